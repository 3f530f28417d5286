# Scrapes the pods that have the label below, on each port that they declare as gradwatch-0, gradwatch-1, ...
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gradwatch
spec:
  # Without this, only pods in the PodMonitor's own namespace are found:
  # namespaceSelector: {any: true}
  selector:
    matchLabels:
      gradwatch: "true"
  podMetricsEndpoints:
    - {port: gradwatch-0, interval: 10s}
    - {port: gradwatch-1, interval: 10s}
    - {port: gradwatch-2, interval: 10s}
    - {port: gradwatch-3, interval: 10s}
    - {port: gradwatch-4, interval: 10s}
    - {port: gradwatch-5, interval: 10s}
    - {port: gradwatch-6, interval: 10s}
    - {port: gradwatch-7, interval: 10s}
