# Gives every replica the CA in the Secret `ca`. Left alone, each would make one of its own.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: guard.yaml
