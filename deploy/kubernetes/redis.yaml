apiVersion: v1
kind: Service
metadata: { name: redis, namespace: rollstream }
spec:
  selector: { app: redis }
  ports: [{ port: 6379 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: redis, namespace: rollstream }
spec:
  serviceName: redis
  selector: { matchLabels: { app: redis } }
  template:
    metadata: { labels: { app: redis } }
    spec:
      automountServiceAccountToken: false
      securityContext: { runAsNonRoot: true, runAsUser: 999, fsGroup: 999, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: redis
          image: redis:8
          command: [redis-server, --requirepass, $(REDISCLI_AUTH), --dir, /data]
          args: [--appendonly, "yes", --appendfsync, always, --maxmemory, 2gb, --maxmemory-policy, noeviction]
          env:
            - name: REDISCLI_AUTH
              valueFrom: { secretKeyRef: { name: redis, key: password } }
          readinessProbe: { exec: { command: [sh, -c, redis-cli ping | grep -q PONG] }, periodSeconds: 2 }
          livenessProbe: { tcpSocket: { port: 6379 } }
          # Finished rollouts are stored even above maxmemory, and rewriting the log copies pages.
          resources: { requests: { cpu: 500m, memory: 4Gi }, limits: { memory: 4Gi } }
          volumeMounts: [{ name: data, mountPath: /data }]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 20Gi } } }
