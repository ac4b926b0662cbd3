# The agents, each also writing a JSON record for every attempt on a NodePort to its pod's log.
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
        value: [watch, --no-hooks, --output, json]
      - op: replace
        path: /spec/template/spec/containers/0/resources/requests
        value: {cpu: 50m, memory: 128Mi}
