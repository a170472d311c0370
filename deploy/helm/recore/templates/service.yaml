# It only gives each pod a name. Clients get the names from etcd.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "recore.name" . }}
  labels: {{- include "recore.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # Servers must find each other before any is ready, and they serve while copies are being rebuilt.
  publishNotReadyAddresses: true
  selector: {{- include "recore.labels" . | nindent 4 }}
  ports:
    - {name: recore, port: 7411, targetPort: recore}
    - {name: metrics, port: 9411, targetPort: metrics}
