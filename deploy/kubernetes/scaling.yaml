# The backlog adds workers. The second metric keeps those that are busy when the backlog is gone.
# An adapter must serve both metrics to the cluster; docs/deploying.md has its rules.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: { name: session, namespace: rollstream }
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: session }
  maxReplicas: 20
  metrics:
    - type: External
      external:
        metric: { name: rollstream_backlog, selector: { matchLabels: { stage: session } } }
        target: { type: AverageValue, averageValue: "32" }
    - type: Pods
      pods:
        metric: { name: rollstream_busy }
        target: { type: AverageValue, averageValue: "32" }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: { name: scorer, namespace: rollstream }
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: scorer }
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric: { name: rollstream_backlog, selector: { matchLabels: { stage: scorer } } }
        target: { type: AverageValue, averageValue: "256" }
    - type: Pods
      pods:
        metric: { name: rollstream_busy }
        target: { type: AverageValue, averageValue: "64" }
