# docs/guides/kubernetes.md explains these. You must set image.repository and cluster.url.

image:
  # Where you pushed what `make image` built.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets.
  pullSecrets: []

cluster:
  # etcd://HOST:PORT/NAME, with commas between etcd's members. Clients connect to the same URL.
  url: ""
  # The copies of each row, and how many unnamed checkpoints are kept. Neither can change later.
  replicas: 2
  keep: 2

# The number of pods. Before you lower it, run `recore cluster remove` for each pod that will go.
servers: 3

resources:
  requests:
    cpu: "1"
  limits:
    memory: 4Gi
# The share of the memory limit that is the budget for rows and index. The rest is for calls' buffers.
budgetPercent: 70

# Each server's volume. Neither can change in an upgrade.
storage:
  size: 50Gi
  # The default is the cluster's default class.
  className: ""

tokens:
  # Without tokens or mutual TLS, whoever reaches the pods can read and change every row.
  enabled: true
  # A Secret with the keys token and read-token. By default, the chart generates one.
  secret: ""

tls:
  # A Secret with tls.crt, tls.key and ca.crt. Naming one turns TLS on.
  secret: ""
  # Take only clients with a certificate that ca.crt signed.
  mutual: false

# The names of Secrets, for an etcd that needs them.
etcd:
  # With ca.crt. Naming one turns TLS on.
  caSecret: ""
  # With tls.crt and tls.key.
  certificateSecret: ""
  # With username and password.
  passwordSecret: ""

metrics:
  # Add the prometheus.io annotations. The scrape job must then send the read-only token itself.
  annotations: false
  # For the Prometheus Operator.
  podMonitor:
    enabled: false
    labels: {}

# "required" gives each server a node of its own. "preferred" lets them share when there are too few.
antiAffinity: required
# The label that holds the zone, on nodes for spreading the pods, and on pods for placing the copies.
zoneLabel: topology.kubernetes.io/zone
clusterDomain: cluster.local
# How long a server may take to save its rows when it is stopped.
terminationGracePeriodSeconds: 300

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

# More flags for `recore serve`, such as --index=ssd.
extraArgs: []
# More variables, as in a container's env.
extraEnv: []
podAnnotations: {}
nodeSelector: {}
tolerations: []
priorityClassName: ""
