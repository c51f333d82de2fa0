apiVersion: v1
kind: Namespace
metadata:
  name: rollstream
  labels: { pod-security.kubernetes.io/enforce: restricted }
---
# Only Redis and the workers' metrics take connections. The dashboard is reached with `kubectl port-forward`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: metrics-only, namespace: rollstream }
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 9100 }]
      from:
        - namespaceSelector:
            matchExpressions: [{ key: kubernetes.io/metadata.name, operator: NotIn, values: [rollstream-boxes] }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: redis, namespace: rollstream }
spec:
  podSelector: { matchLabels: { app: redis } }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 6379 }]
      from: [{ podSelector: {} }]
