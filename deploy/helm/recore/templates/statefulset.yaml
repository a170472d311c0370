{{- include "recore.check" . -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "recore.name" . }}
  labels: {{- include "recore.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.servers }}
  serviceName: {{ include "recore.name" . }}
  # No server is ready until enough of them have started.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "recore.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "recore.labels" . | nindent 8 }}
      {{- $annotations := dict "kubectl.kubernetes.io/default-container" "server" }}
      {{- if .Values.metrics.annotations }}
      {{- $_ := set $annotations "prometheus.io/scrape" "true" }}
      {{- $_ = set $annotations "prometheus.io/port" "9411" }}
      {{- $_ = set $annotations "prometheus.io/scheme" (empty .Values.tls.secret | ternary "http" "https") }}
      {{- end }}
      annotations: {{- mergeOverwrite $annotations (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # A Service's variables could pass for recore's own.
      enableServiceLinks: false
      # As process 1, a server would ignore SIGTERM while it loads its store.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      initContainers:
        - name: create-cluster
          args:
            - cluster
            - create
            - {{ .Values.cluster.url | quote }}
            - --replicas={{ int .Values.cluster.replicas }}
            - --keep={{ int .Values.cluster.keep }}
          {{- include "recore.container" . | nindent 10 }}
      containers:
        - name: server
          args:
            - serve
            - {{ printf "--cluster=%s" .Values.cluster.url | quote }}
            - --path=/data/store
            - --memory={{ include "recore.budget" . }}
            - --listen=$(POD_IP):7411
            - --metrics=$(POD_IP):9411
            - --advertise=$(POD_NAME).{{ include "recore.domain" . }}:7411
            - --host=$(NODE_NAME)
            - --zone=$(ZONE)
            {{- if .Values.tls.secret }}
            - --tls-certificate=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            - --peer-ca=/secrets/tls/ca.crt
            {{- end }}
            {{- if .Values.tls.mutual }}
            - --tls-ca=/secrets/tls/ca.crt
            {{- else if not .Values.tokens.enabled }}
            - --insecure
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: recore, containerPort: 7411}
            - {name: metrics, containerPort: 9411}
          # The port answers while the store loads, so a long load trips neither of these.
          startupProbe:
            {{- include "recore.isLive" . | nindent 12 }}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            {{- include "recore.isLive" . | nindent 12 }}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # It fails while any partition lacks a copy. That holds back updates and evictions, and no client.
          readinessProbe:
            {{- include "recore.isReady" . | nindent 12 }}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 1
          {{- include "recore.container" . | nindent 10 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- range $volume, $secret := include "recore.secrets" . | fromYaml }}
        - name: {{ $volume }}
          secret:
            secretName: {{ quote $secret.name }}
            items:
              {{- range $secret.keys }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
        {{- end }}
      affinity:
        podAntiAffinity:
          {{- if eq .Values.antiAffinity "required" }}
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "recore.labels" . | nindent 18 }}
          {{- else }}
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "recore.labels" . | nindent 20 }}
          {{- end }}
      topologySpreadConstraints:
        - topologyKey: {{ .Values.zoneLabel | quote }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "recore.labels" . | nindent 14 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.storage.size | quote }}
