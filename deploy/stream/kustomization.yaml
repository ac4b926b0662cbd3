# The agents, each also writing a JSON record for every attempt on a NodePort to its pod's log,
# and serving metrics on its node's address.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../agent
patches:
  - target:
      kind: DaemonSet
      name: kptrace
    # It runs for weeks, so it adds nothing to netfilter. See docs/stream.md.
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/args
        value: [watch, --no-hooks, --output, json, --metrics, "[$(NODE_IP)]:9469"]
      - op: add
        path: /spec/template/spec/containers/0/env
        value: [{name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}]
      - op: add
        path: /spec/template/spec/containers/0/ports
        value: [{name: metrics, containerPort: 9469}]
      - op: replace
        path: /spec/template/spec/containers/0/resources/requests
        value: {cpu: 50m, memory: 128Mi}
