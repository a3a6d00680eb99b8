scrape_configs:
  - job_name: text-gen
    scrape_interval: 5s
    static_configs:
      - targets: ["text-gen:80"]
