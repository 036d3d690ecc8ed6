# What an executor has beside its Deployment.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: <name>
  labels: {planbus/user: <name>}
spec:
  scaleTargetRef: {name: <name>}
  minReplicaCount: <replicas>
  maxReplicaCount: <max_replicas>
  pollingInterval: 5
  cooldownPeriod: <cooldown>
  # Two for each tool: its live queue, and its held calls. The one that needs most processes decides.
  triggers: <triggers>
---
# A pool at zero starts no process of a new image, so nothing else would register that image's tools.
apiVersion: batch/v1
kind: Job
metadata:
  name: <name>-register
  labels: {planbus/user: <name>}
spec:
  backoffLimit: 12
  ttlSecondsAfterFinished: 600
  template:
    spec: <pod>
