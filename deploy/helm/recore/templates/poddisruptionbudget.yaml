apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "recore.name" . }}
  labels: {{- include "recore.labels" . | nindent 4 }}
spec:
  # A pod that is not ready may hold a partition's last copy, so unhealthyPodEvictionPolicy keeps its default.
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "recore.labels" . | nindent 6 }}
