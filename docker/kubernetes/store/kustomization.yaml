# Makes each limit hold across the replicas, with one Valkey. Its password is in the Secret `store`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - valkey.yaml
  - network.yaml
patches:
  - path: guard.yaml
