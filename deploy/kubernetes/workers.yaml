apiVersion: v1
kind: ServiceAccount
metadata: { name: session, namespace: rollstream }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: session, namespace: rollstream }
spec:
  selector: { matchLabels: { app: session } }
  template:
    metadata:
      labels: { app: session }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9100" }
    spec:
      serviceAccountName: session
      # The pod's own first process then reaps orphans.
      shareProcessNamespace: true
      # A minute longer than the drain, in which the worker removes its boxes and hands their rollouts back.
      terminationGracePeriodSeconds: 600
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: session
          image: rollstream
          # By default --max-recorded follows the node's memory, and not the pod's limit.
          args: [worker, session, --drain=540, --max-recorded=512, --log-format=json, --metrics-host=0.0.0.0, --metrics-port=9100]
          env:
            - name: REDIS_PASSWORD
              valueFrom: { secretKeyRef: { name: redis, key: password } }
            - { name: REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@redis:6379" }
            - { name: ROLLSTREAM_KUBERNETES_NAMESPACE, value: rollstream-boxes }
          envFrom: [{ secretRef: { name: keys, optional: true } }]
          resources: { requests: { cpu: "1", memory: 2Gi }, limits: { memory: 4Gi } }
          ports: [{ name: metrics, containerPort: 9100 }]
          startupProbe: { httpGet: { path: /healthz, port: metrics }, periodSeconds: 2, failureThreshold: 60 }
          livenessProbe: { httpGet: { path: /healthz, port: metrics }, timeoutSeconds: 10, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /readyz, port: metrics }, timeoutSeconds: 5 }
          volumeMounts: [{ name: tmp, mountPath: /tmp }]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes: [{ name: tmp, emptyDir: {} }]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: scorer, namespace: rollstream }
spec:
  selector: { matchLabels: { app: scorer } }
  template:
    metadata:
      labels: { app: scorer }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9100" }
    spec:
      automountServiceAccountToken: false
      # Longer than the drain, which leaves time to hand the remaining work back.
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: scorer
          image: rollstream
          args: [worker, scorer, --drain=25, --log-format=json, --metrics-host=0.0.0.0, --metrics-port=9100]
          env:
            - name: REDIS_PASSWORD
              valueFrom: { secretKeyRef: { name: redis, key: password } }
            - { name: REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@redis:6379" }
          envFrom: [{ secretRef: { name: keys, optional: true } }]
          resources: { requests: { cpu: 500m, memory: 1Gi }, limits: { memory: 2Gi } }
          ports: [{ name: metrics, containerPort: 9100 }]
          startupProbe: { httpGet: { path: /healthz, port: metrics }, periodSeconds: 2, failureThreshold: 60 }
          livenessProbe: { httpGet: { path: /healthz, port: metrics }, timeoutSeconds: 10, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /readyz, port: metrics }, timeoutSeconds: 5 }
          volumeMounts: [{ name: tmp, mountPath: /tmp }]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes: [{ name: tmp, emptyDir: {} }]
---
# The dashboard reads the sink's disk, so they share a pod.
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: sink, namespace: rollstream }
spec:
  serviceName: sink
  selector: { matchLabels: { app: sink } }
  template:
    metadata:
      labels: { app: sink }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9100" }
    spec:
      automountServiceAccountToken: false
      # Longer than the drain, which leaves time to hand the remaining work back.
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: sink
          image: rollstream
          args: [worker, sink, --drain=25, --log-format=json, --metrics-host=0.0.0.0, --metrics-port=9100]
          env: &redis
            - name: REDIS_PASSWORD
              valueFrom: { secretKeyRef: { name: redis, key: password } }
            - { name: REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@redis:6379" }
          resources: { requests: { cpu: 250m, memory: 512Mi }, limits: { memory: 1Gi } }
          ports: [{ name: metrics, containerPort: 9100 }]
          startupProbe: { httpGet: { path: /healthz, port: metrics }, periodSeconds: 2, failureThreshold: 60 }
          livenessProbe: { httpGet: { path: /healthz, port: metrics }, timeoutSeconds: 10, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /readyz, port: metrics }, timeoutSeconds: 5 }
          volumeMounts: [{ name: tmp, mountPath: /tmp }, { name: runs, mountPath: /data/runs }]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
        - name: dashboard
          image: rollstream
          args: [dashboard, /data/runs]
          env: *redis
          resources: { requests: { cpu: 100m, memory: 512Mi }, limits: { memory: 2Gi } }
          volumeMounts: [{ name: tmp, mountPath: /tmp }, { name: runs, mountPath: /data/runs, readOnly: true }]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes: [{ name: tmp, emptyDir: {} }]
  volumeClaimTemplates:
    - metadata: { name: runs }
      spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 100Gi } } }
