route:
  receiver: quiet
  # No rank here: a fault on 512 ranks is one notification.
  group_by: [alertname, run]
  # Long enough for every rank to be scraped once.
  group_wait: 15s
  group_interval: 10m
  repeat_interval: 24h
  routes:
    - matchers: [severity="critical"]
      receiver: page
      repeat_interval: 4h

# Until you give these a destination, alerts show only in Alertmanager and Grafana.
# slack_configs, email_configs and pagerduty_configs go in the same place.
receivers:
  - name: page
    # webhook_configs:
    #   - url: https://example.com/page
    #     max_alerts: 20
    #     send_resolved: false
  - name: quiet
    # webhook_configs:
    #   - url: https://example.com/quiet
    #     max_alerts: 20
    #     send_resolved: false
