{{- if and .Values.tokens.enabled (not .Values.tokens.secret) }}
{{- $name := include "recore.tokenSecret" . }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "recore.labels" . | nindent 4 }}
  annotations:
    # So that tokens.secret can name it later, and clients' tokens last as long as the volumes.
    helm.sh/resource-policy: keep
data:
  {{- range list "token" "read-token" }}
  {{ . }}: {{ dig "data" . (randAlphaNum 48 | b64enc) $existing | quote }}
  {{- end }}
{{- end }}
