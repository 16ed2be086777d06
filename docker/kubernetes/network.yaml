# Every pod in the namespace, whatever its labels: nothing in, and out only to the proxy port. No DNS,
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
        - podSelector:
            matchLabels: {app.kubernetes.io/name: egressguard}
      ports:
        - {protocol: TCP, port: 3128}
---
# What the guards have besides. Whoever may put this label on a pod may leave the sandbox.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: guard
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: egressguard}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {}
      ports:
        - {protocol: TCP, port: 3128}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {protocol: TCP, port: 9750}
  egress:
    # The guard refuses metadata addresses itself. This holds even if it is broken into.
    - to:
        - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}
        - ipBlock: {cidr: "::/0", except: ["fd00:ec2::254/128", "fe80::/10"]}
    # The cluster's resolver may be a pod, or a cache on a link-local address.
    - ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
