{{- define "recore.name" -}}
{{ .Release.Name }}{{ if not (contains "recore" .Release.Name) }}-recore{{ end }}
{{- end }}

{{/* A pod's host name is its own name, a dot, and this. */}}
{{- define "recore.domain" -}}
{{ include "recore.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "recore.tokenSecret" -}}
{{ .Values.tokens.secret | default (printf "%s-tokens" (include "recore.name" .)) }}
{{- end }}

{{/* No version is among them, since selectors and claim templates cannot change. */}}
{{- define "recore.labels" -}}
app.kubernetes.io/name: recore
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* In bytes. */}}
{{- define "recore.budget" -}}
{{- $limit := dig "limits" "memory" "" .Values.resources | toString }}
{{- if not (regexMatch "^[1-9][0-9]{0,6}[MG]i?$|^[1-9][0-9]{0,2}Ti?$" $limit) }}
{{- fail (printf "resources.limits.memory must be a whole number of Mi, Gi, Ti, M, G or T, such as 16Gi; got %q" $limit) }}
{{- end }}
{{- $units := dict "M" 1000000 "G" 1000000000 "T" 1000000000000 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $bytes := mul (regexFind "[0-9]+" $limit) (get $units (regexFind "[A-Z]i?" $limit)) }}
{{- $budget := div (mul $bytes .Values.budgetPercent) 100 }}
{{- if lt (sub $bytes $budget) 134217728 }}
{{- fail "the budget must leave 128Mi for buffers; raise resources.limits.memory, or lower budgetPercent" }}
{{- end }}
{{- $budget }}
{{- end }}

{{/* What values.schema.json cannot check, or cannot explain. */}}
{{- define "recore.check" -}}
{{- $name := include "recore.name" . }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,51}$" $name) }}
{{- fail (printf "%q must start with a letter, and have no dots and at most 52 characters; name the release otherwise" $name) }}
{{- end }}
{{- with .Values }}
{{- if not .image.repository }}
{{- fail "set image.repository to where you pushed the image that `make image` builds" }}
{{- end }}
{{- if not (regexMatch `^etcd://([-\w.:\[\]]+:\d+,)*[-\w.:\[\]]+:\d+/[-\w.]+$` .cluster.url) }}
{{- fail "set cluster.url to etcd://HOST:PORT/NAME. Put commas between etcd's members, and with --set, a backslash before each comma" }}
{{- end }}
{{- if and .servers (lt (int .servers) (int .cluster.replicas)) }}
{{- fail "servers must be at least cluster.replicas, or 0 to stop them all" }}
{{- end }}
{{- if and .tokens.secret (not .tokens.enabled) }}
{{- fail "tokens.secret needs tokens.enabled" }}
{{- end }}
{{- if and .tls.mutual (not .tls.secret) }}
{{- fail "tls.mutual needs tls.secret" }}
{{- end }}
{{- if and .etcd.certificateSecret (not .etcd.caSecret) }}
{{- fail "etcd.certificateSecret needs etcd.caSecret" }}
{{- end }}
{{- end }}
{{- end }}

{{/* What both containers have. `kubectl exec` inherits the variables, so its commands need no token. */}}
{{- define "recore.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy | quote }}
resources: {{- toYaml .Values.resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
env:
  - name: POD_NAME
    valueFrom: {fieldRef: {fieldPath: metadata.name}}
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  - name: NODE_NAME
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  {{- /* A pod cannot read its node's labels. This is empty unless the label is copied to the pod. */}}
  - name: ZONE
    valueFrom: {fieldRef: {fieldPath: {{ printf "metadata.labels['%s']" .Values.zoneLabel | quote }}}}
  {{- if .Values.tokens.enabled }}
  - {name: RECORE_TOKEN_FILE, value: /secrets/tokens/token}
  - {name: RECORE_READ_TOKEN_FILE, value: /secrets/tokens/read-token}
  {{- end }}
  {{- if .Values.etcd.caSecret }}
  - {name: RECORE_ETCD_CA, value: /secrets/etcd-ca/ca.crt}
  {{- end }}
  {{- if .Values.etcd.certificateSecret }}
  - {name: RECORE_ETCD_CERTIFICATE, value: /secrets/etcd-certificate/tls.crt}
  - {name: RECORE_ETCD_KEY, value: /secrets/etcd-certificate/tls.key}
  {{- end }}
  {{- with .Values.etcd.passwordSecret }}
  - name: RECORE_ETCD_USER
    valueFrom: {secretKeyRef: {name: {{ quote . }}, key: username}}
  - {name: RECORE_ETCD_PASSWORD_FILE, value: /secrets/etcd-password/password}
  {{- end }}
  {{- with .Values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
volumeMounts:
  - {name: data, mountPath: /data}
  - {name: tmp, mountPath: /tmp}
  {{- range $volume, $_ := include "recore.secrets" . | fromYaml }}
  - {name: {{ $volume }}, mountPath: /secrets/{{ $volume }}, readOnly: true}
  {{- end }}
{{- end }}

{{/* The Secrets to mount, by volume. Only these keys are mounted, and a pod waits until they exist. */}}
{{- define "recore.secrets" -}}
{{- if .Values.tokens.enabled }}
tokens: {name: {{ include "recore.tokenSecret" . | quote }}, keys: [token, read-token]}
{{- end }}
{{- with .Values.tls.secret }}
tls: {name: {{ quote . }}, keys: [tls.crt, tls.key, ca.crt]}
{{- end }}
{{- with .Values.etcd.caSecret }}
etcd-ca: {name: {{ quote . }}, keys: [ca.crt]}
{{- end }}
{{- with .Values.etcd.certificateSecret }}
etcd-certificate: {name: {{ quote . }}, keys: [tls.crt, tls.key]}
{{- end }}
{{- with .Values.etcd.passwordSecret }}
etcd-password: {name: {{ quote . }}, keys: [password]}
{{- end }}
{{- end }}

{{/* The arguments of `recore status`, in a server's container. */}}
{{- define "recore.status" -}}
- status
- {{ .Values.cluster.url | quote }}
{{- if .Values.tls.secret }}
- --tls-ca=/secrets/tls/ca.crt
{{- end }}
{{- if .Values.tls.mutual }}
- --tls-certificate=/secrets/tls/tls.crt
- --tls-key=/secrets/tls/tls.key
{{- end }}
{{- end }}

{{/* The kubelet has no certificate to show, so under mutual TLS it cannot get a page. */}}
{{- define "recore.isLive" -}}
{{- if .Values.tls.mutual -}}
tcpSocket: {port: metrics}
{{- else -}}
httpGet: {port: metrics, path: /live, scheme: {{ if .Values.tls.secret }}HTTPS{{ else }}HTTP{{ end }}}
{{- end }}
{{- end }}

{{- define "recore.isReady" -}}
{{- if .Values.tls.mutual -}}
exec:
  command:
    - recore
    {{- include "recore.status" . | nindent 4 }}
{{- else -}}
httpGet: {port: metrics, path: /ready, scheme: {{ if .Values.tls.secret }}HTTPS{{ else }}HTTP{{ end }}}
{{- end }}
{{- end }}
