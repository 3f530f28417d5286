# kubectl apply -k deploy/kubernetes --namespace NAMESPACE
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - podmonitor.yaml
  - prometheusrule.yaml
  - dashboards.yaml
# kube-prometheus-stack only picks up objects that have its release name:
# labels:
#   - pairs: {release: kube-prometheus-stack}
