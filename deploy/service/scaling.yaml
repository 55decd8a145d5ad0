apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: feedline
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: feedline}
  minReplicas: 3
  maxReplicas: 12
  metrics:
  - type: Resource
    resource:
      name: cpu
      target: {type: Utilization, averageUtilization: 70}
  behavior:
    scaleDown:  # Slow, because an evaluation lowers the load only briefly, and a new replica has cold caches.
      stabilizationWindowSeconds: 900
      policies:
      - {type: Pods, value: 1, periodSeconds: 120}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: feedline
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: feedline}
