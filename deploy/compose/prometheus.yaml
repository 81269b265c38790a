global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [rules.yaml]
scrape_configs:
  - job_name: itemfold-operator
    static_configs:
      - targets: ["operator:9464"]
  - job_name: itemfold-cache
    static_configs:
      - targets: ["cache:8464"]
