# The agents, each also writing a JSON record for every attempt on a NodePort to its pod's log.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../agent
patches:
  - target:
      kind: DaemonSet
      name: kptrace
    # A table that stays for weeks would end up in someone's saved ruleset, so kptrace adds none.
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/args
        value: [watch, --read-only, --output, json]
      - op: replace
        path: /spec/template/spec/containers/0/resources/requests
        value: {cpu: 50m, memory: 128Mi}
