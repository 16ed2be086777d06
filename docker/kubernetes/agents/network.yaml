# Every pod in the namespace, whatever its labels: nothing in, and out only to the guards' proxy port. No DNS,
# since a look-up carries data out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-the-guard
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: egressguard}
          podSelector:
            matchLabels: {app.kubernetes.io/name: egressguard}
      ports:
        - {protocol: TCP, port: 3128}
