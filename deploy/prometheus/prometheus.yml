global:
  # At 15 s or less, a job that ends waits for its last scrape.
  scrape_interval: 5s

rule_files:
  - alerts.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: gradwatch
    # For jobs that set GRADWATCH_METRICS_TOKEN:
    # authorization:
    #   credentials_file: /etc/prometheus/token
    static_configs:
      # The default ports of eight ranks on this machine. Those that no job uses show as down, which alerts nobody.
      - targets:
          - 127.0.0.1:19400
          - 127.0.0.1:19401
          - 127.0.0.1:19402
          - 127.0.0.1:19403
          - 127.0.0.1:19404
          - 127.0.0.1:19405
          - 127.0.0.1:19406
          - 127.0.0.1:19407
    file_sd_configs:
      - files: [/etc/gradwatch/targets/*.json]
        # Network file systems send no change events.
        refresh_interval: 5s

  - job_name: pushgateway
    # Keeps the job and instance that each rank pushed.
    honor_labels: true
    # One answer holds every rank, those of the last few restarts included, and takes seconds with hundreds of them.
    scrape_interval: 15s
    scrape_timeout: 15s
    static_configs:
      - targets: ["127.0.0.1:9091"]
