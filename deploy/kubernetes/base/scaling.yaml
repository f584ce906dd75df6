apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: { name: maculens }
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: maculens }
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource: { name: cpu, target: { type: Utilization, averageUtilization: 70 } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: maculens }
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: maculens }
