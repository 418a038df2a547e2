# A server, Prometheus and Grafana, on this machine's loopback address alone.
name: weft

services:
  server:
    image: weft-vllm:0.1.0
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command:
      - ${MODEL:?set it to the model to serve}
      - --attention-backend=${ATTENTION_BACKEND:-WEFT} # auto leaves the choice to vLLM
      - --shutdown-timeout=120 # without it, vLLM aborts the requests that it is running
    stop_grace_period: 135s
    environment:
      - HF_TOKEN
      - VLLM_API_KEY
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/cache"]
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 30m
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.13.1
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a password for the user admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/weft.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  cache:
  grafana:
  prometheus:
