# kubectl apply -k docker/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: egressguard

resources:
  - namespace.yaml
  - network.yaml
  - guard.yaml

# Each needs a Secret. See docs/kubernetes.md.
components:
  # - store         # limits that hold across the replicas
  # - decryption    # for a policy that decrypts

configMapGenerator:
  - name: policy
    # Add cluster.jwks for a policy that knows pods by their service accounts.
    files: [policy.yaml]
    options:
      # The guards reload a changed policy. A new name would restart them and cut every tunnel.
      disableNameSuffixHash: true

images:
  # Where you pushed the image built from docker/Dockerfile.
  - name: egressguard
    newName: registry.example.com/egressguard
    # Give each build a tag of its own: a node keeps the image that it has for a tag.
    newTag: 0.3.0
