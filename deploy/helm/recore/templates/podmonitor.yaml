{{- if .Values.metrics.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "recore.name" . }}
  labels: {{- merge (include "recore.labels" . | fromYaml) (.Values.metrics.podMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "recore.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      {{- if .Values.tokens.enabled }}
      authorization:
        credentials: {name: {{ include "recore.tokenSecret" . | quote }}, key: read-token}
      {{- end }}
      {{- with .Values.tls.secret }}
      scheme: https
      tlsConfig:
        # Prometheus dials the pods' addresses, and they all show one certificate.
        serverName: {{ include "recore.name" $ }}-0.{{ include "recore.domain" $ }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
        {{- if $.Values.tls.mutual }}
        cert:
          secret: {name: {{ quote . }}, key: tls.crt}
        keySecret: {name: {{ quote . }}, key: tls.key}
        {{- end }}
      {{- end }}
{{- end }}
