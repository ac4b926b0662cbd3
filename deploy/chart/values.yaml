# With these values the agents are idle: they open no port, and trace nothing until someone asks.

image:
  # There is no public image. Build one with `cargo xtask image`, and name your copy of it here.
  repository: localhost/kptrace
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Writes a record for each attempt to the pod's log.
stream:
  enabled: false
  # json, ecs or ocsf.
  output: json
  failuresOnly: false

# Serves Prometheus metrics on the node's own address, without authentication.
metrics:
  enabled: false
  port: 9469

# Keeps the failures, and counts of the rest, in a directory on each node.
recorder:
  enabled: false
  directory: /var/lib/kptrace
  size: 50MB

# More flags for the watch behind those three, such as [--service, shop/web]. It watches every NodePort by default.
watchFlags: []

# These two need the Prometheus Operator, and the labels by which your Prometheus selects such objects.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
alerts:
  enabled: false
  labels: {}

# A ConfigMap for the sidecar that loads Grafana's dashboards.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# If empty, the requests suit an idle agent, or a watch if one is enabled.
resources: {}
priorityClassName: ""
nodeSelector:
  kubernetes.io/os: linux
# Control-plane nodes, and tainted ones, serve NodePorts too.
tolerations:
  - operator: Exists
