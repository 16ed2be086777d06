# Agents belong in agents/. One that runs here is confined in the same way.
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
        - namespaceSelector:
            matchLabels: {egressguard/agents: "true"}
        - podSelector: {}
      ports:
        - {protocol: TCP, port: 3128}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {protocol: TCP, port: 9750}
  egress:
    # The guard refuses metadata addresses itself. This holds even if it is broken into, except on port 53.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except:
              - 169.254.0.0/16
              - 168.63.129.16/32
              - 100.100.100.200/32
              - 100.96.0.96/32
              - 100.80.80.80/32
              - 192.0.0.192/32
        - ipBlock:
            cidr: "::/0"
            except:
              - fe80::/10
              - fd00:ec2::254/128
              - fd00:ec2::23/128
              - fd20:ce::254/128
              - fd00:c1::a9fe:a9fe/128
              - fd00:42::42/128
              - fd00:a9fe:a9fe::1/128
              - fd00:100::100:200/128
    # The cluster's resolver may be a pod, or a cache on a link-local address.
    - ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
