# kptrace's agents. They open no port, and trace nothing until `kptrace watch --all-nodes` asks.
# Whoever may exec into these pods is root on the nodes.
apiVersion: v1
kind: Namespace
metadata:
  name: kptrace
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kptrace
  namespace: kptrace
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kptrace-agent
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # Pods say why a Service has no endpoints, and are followed when they are selected by name.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # Nodes say which one this is.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kptrace-agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kptrace-agent
subjects:
  - kind: ServiceAccount
    name: kptrace
    namespace: kptrace
---
# The two roles for people who trace. Nobody is bound to them here.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kptrace-user
  namespace: kptrace
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  # A WebSocket starts with a GET; newer API servers ask for `create` as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kptrace-user
# What the agents may read, to ask on behalf of one that cannot reach the API server.
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # Nodes also show which of them has no agent.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list]
  # The rest is for the client alone: to find a workload's pods, and to say what a NetworkPolicy lacks.
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets, replicasets]
    verbs: [get, list]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kptrace
  namespace: kptrace
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: kptrace
      app.kubernetes.io/component: agent
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 34%
  template:
    metadata:
      labels: *labels
      annotations:
        # The runtimes' default profiles hide the node's processes. The field appArmorProfile needs Kubernetes 1.30.
        container.apparmor.security.beta.kubernetes.io/agent: unconfined
    spec:
      serviceAccountName: kptrace
      # The node is the network namespace that kptrace runs in.
      hostNetwork: true
      # Pods' namespaces and sockets' owners are found in /proc.
      hostPID: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      nodeSelector:
        kubernetes.io/os: linux
      # Control-plane nodes, and tainted ones, serve NodePorts too.
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: localhost/kptrace:0.1.0
          imagePullPolicy: IfNotPresent
          command: [kptrace]
          args: [agent]
          resources:
            requests:
              cpu: 1m
              memory: 16Mi
            limits:
              memory: 512Mi
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add:
                - BPF # Loads the probes,
                - PERFMON # and lets them read kernel memory.
                - NET_ADMIN # Attaches to netfilter, and reads and traces rules.
                - NET_RAW # Reads legacy iptables.
                - SYS_ADMIN # Enters a pod's network namespace to list its sockets, or to connect from there.
                - SYS_PTRACE # Finds that namespace, and a socket's process,
                - DAC_READ_SEARCH # whichever user runs it.
                - SYSLOG # Names the kernel function that dropped a packet.
                - SYS_RESOURCE # Raises the limit on locked memory, for the probes before Linux 5.11.
            seccompProfile:
              type: RuntimeDefault
            seLinuxOptions:
              type: spc_t
