templates: [gradwatch.tmpl, defaults.tmpl]

route:
  receiver: quiet
  # No rank here: a fault on 512 ranks is one notification.
  group_by: [alertname, namespace, run]
  # Long enough for every rank to be scraped once.
  group_wait: 15s
  # Well under the five minutes for which a crash alerts, or a run's second fault could come and go untold.
  group_interval: 1m
  repeat_interval: 24h
  routes:
    - matchers: [severity="critical"]
      receiver: page
      repeat_interval: 4h

# Until you give these a destination, alerts show only in Alertmanager and Grafana.
# Slack and e-mail get their wording from the templates. `gradwatch drill --deploy .` in deploy/ tries it all.
receivers:
  - name: page
    # slack_configs:
    #   - api_url: https://hooks.slack.com/services/...
    # webhook_configs:
    #   - url: https://example.com/page
    #     max_alerts: 20
    #     send_resolved: false
  - name: quiet
    # email_configs:
    #   - to: training@example.com
    #     from: gradwatch@example.com
    #     smarthost: smtp.example.com:587
    # webhook_configs:
    #   - url: https://example.com/quiet
    #     max_alerts: 20
    #     send_resolved: false
