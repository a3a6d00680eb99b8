rule_files: [alerts.yaml]
scrape_configs:
  - job_name: text-gen
    scrape_interval: 5s
    authorization: {credentials_file: /etc/prometheus/api-key}
    static_configs:
      - targets: ["text-gen:80"]
