global:
  scrape_interval: 5s

scrape_configs:
  # Every API process gives the whole deployment's figures, so one target is enough.
  - job_name: tokenspool
    authorization:
      credentials_file: /tmp/key
    static_configs:
      - targets: ["api:8000"]
