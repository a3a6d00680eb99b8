services:
  text-gen:
    build: ..
    environment:
      MODEL_ID: ${MODEL_ID:?Set MODEL_ID to a Hub id}
      HF_TOKEN:
      API_KEY:
      # The container listens on every address, so it cannot tell that its port is published on loopback only.
      ALLOWED_HOSTS: text-gen${ALLOWED_HOSTS:+,}${ALLOWED_HOSTS:-}
    ports: ["127.0.0.1:8080:80"]
    volumes: ["models:/data"]
    # Longer than the launcher's own drain period.
    stop_grace_period: 100s
  prometheus:
    image: prom/prometheus
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
    configs: [{source: api-key, target: /etc/prometheus/api-key}]

configs:
  # A server with no key ignores the one that it is sent.
  api-key: {content: "${API_KEY:-none}"}

volumes:
  models:
