# Every service shares the host's network and listens on its loopback. That is how Prometheus reaches
# a job on 127.0.0.1 without the job, or the stack, being open to other machines.
name: gradwatch

x-service: &service
  network_mode: host
  restart: unless-stopped

services:
  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --web.listen-address=127.0.0.1:9090
      - --web.external-url=http://127.0.0.1:9090
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=45d
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - ${GRADWATCH_DISCOVERY_DIR:-./targets}:/etc/gradwatch/targets:ro
      - prometheus:/prometheus

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.28.1
    command:
      - --web.listen-address=127.0.0.1:9093
      # For the links in messages, which would otherwise name this machine. Behind a proxy, give the proxy's address.
      - --web.external-url=http://127.0.0.1:9093
      # Empty, or it would listen for peers on every interface.
      - --cluster.listen-address=
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
    volumes:
      - ./alertmanager:/etc/alertmanager:ro
      - alertmanager:/alertmanager

  pushgateway:
    <<: *service
    image: prom/pushgateway:v1.11.1
    command:
      - --web.listen-address=127.0.0.1:9091
      - --persistence.file=
      # The check reads every group at every push, which a few hundred ranks are enough to overload.
      - --push.disable-consistency-check

  grafana:
    <<: *service
    image: grafana/grafana:12.3.1
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SERVER_HTTP_PORT: "3000"
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_ADMIN_PASSWORD:?set it in .env, or let `gradwatch init` make one}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/gradwatch/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../dashboards:/etc/gradwatch/dashboards:ro
      - grafana:/var/lib/grafana

  # docker compose --profile demo up
  demo:
    profiles: [demo]
    network_mode: host
    build:
      # The checkout that has the Dockerfile.
      context: ${GRADWATCH_SOURCE:-..}
    environment:
      GRADWATCH_RUN: demo
      GRADWATCH_METRICS_HOST: 127.0.0.1
      # Clear of the ports that real jobs take; its metrics go through the gateway.
      GRADWATCH_METRICS_PORT: "19399"
      GRADWATCH_PUSHGATEWAY: 127.0.0.1:9091
    depends_on: [pushgateway]

volumes:
  prometheus:
  alertmanager:
  grafana:
