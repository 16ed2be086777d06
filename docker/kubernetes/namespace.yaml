apiVersion: v1
kind: Namespace
metadata:
  name: egressguard
  labels:
    # Refuses hostNetwork and privileged pods, which no NetworkPolicy holds.
    pod-security.kubernetes.io/enforce: baseline
