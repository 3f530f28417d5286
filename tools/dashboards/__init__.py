"""Generates dashboards/*.json and the Kubernetes manifests that repeat them and the alert rules."""
