apiVersion: v1
kind: ServiceAccount
metadata:
  name: kptrace
  namespace: {{ .Release.Namespace | quote }}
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
    namespace: {{ .Release.Namespace | quote }}
---
# The two roles for people who trace. Nobody is bound to them here.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kptrace-user
  namespace: {{ .Release.Namespace | quote }}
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
