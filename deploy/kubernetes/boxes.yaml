# Where the kubernetes runtime makes its pods, and all that a session worker may do in the cluster.
# Keep secrets and other programs out of this namespace: whoever can create a pod in it can read them.
apiVersion: v1
kind: Namespace
metadata:
  name: rollstream-boxes
  # A box runs as root, but gets nothing of its node's.
  labels: { pod-security.kubernetes.io/enforce: baseline }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: boxes, namespace: rollstream-boxes }
rules:
  - { apiGroups: [""], resources: [pods], verbs: [create, get, list, patch, delete] }
  - { apiGroups: [""], resources: [pods/exec], verbs: [create, get] }
  # A worker that may also create them does so if they are missing.
  - { apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: boxes, namespace: rollstream-boxes }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: boxes }
subjects: [{ kind: ServiceAccount, name: session, namespace: rollstream }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: rollstream-boxes-no-ingress, namespace: rollstream-boxes }
spec:
  podSelector: { matchExpressions: [{ key: rollstream/owner, operator: Exists }] }
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: rollstream-boxes-no-egress, namespace: rollstream-boxes }
spec:
  podSelector: { matchLabels: { rollstream/network: none } }
  policyTypes: [Egress]
