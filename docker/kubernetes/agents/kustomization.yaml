# A namespace for agents, away from the guards' Secrets. For another, copy this folder and change the name.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: agents

resources:
  - namespace.yaml
  - network.yaml
