# `kubectl apply -k deploy` installs the agents. See docs/cluster.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - agent
