services:
  text-gen:
    build: ..
    environment:
      MODEL_ID: ${MODEL_ID:?Set MODEL_ID to a Hub id}
      HF_TOKEN:
    ports: ["127.0.0.1:8080:80"]
    volumes: ["models:/data"]
    # Longer than the launcher's own drain period.
    stop_grace_period: 100s
  prometheus:
    image: prom/prometheus
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]

volumes:
  models:
