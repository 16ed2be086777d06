apiVersion: v1
kind: Namespace
metadata:
  name: agents
  labels:
    # The guards accept connections from namespaces with this label.
    egressguard/agents: "true"
    # Refuses hostNetwork and privileged pods, which no NetworkPolicy holds.
    pod-security.kubernetes.io/enforce: baseline
---
# The example pod's identity. It has no rights in the cluster.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: agent
automountServiceAccountToken: false
