global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: llm
    static_configs:
      - targets: ["server:8000"]
        labels:
          attention: weft # this target should have Weft's metrics, and WeftMetricsMissing fires if it has none
          track: baseline # or canary: the dashboard and WeftCanarySlower compare the two
