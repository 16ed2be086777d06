# An example, to apply once the Service exists: a pod learns only of Services older than itself.
apiVersion: v1
kind: Pod
metadata:
  name: agent
  namespace: egressguard
spec:
  automountServiceAccountToken: false
  enableServiceLinks: true
  # Look-ups fail at once, where the cluster's resolver, which is out of reach, would make them hang.
  dnsPolicy: None
  dnsConfig:
    nameservers: [127.0.0.1]
  securityContext:
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: agent
      image: python:3.13-slim
      command: [sleep, infinity]
      securityContext:
        allowPrivilegeEscalation: false
        # A NetworkPolicy covers TCP, UDP and SCTP. Raw sockets could speak the rest.
        capabilities: {drop: [NET_RAW]}
      # The table of `egressguard env`. Kubernetes expands $(...) here, but not in envFrom.
      env:
        - {name: HTTPS_PROXY, value: "http://$(GUARD_SERVICE_HOST):3128"}
        - {name: https_proxy, value: "http://$(GUARD_SERVICE_HOST):3128"}
        - {name: HTTP_PROXY, value: "http://$(GUARD_SERVICE_HOST):3128"}
        - {name: http_proxy, value: "http://$(GUARD_SERVICE_HOST):3128"}
        - {name: NO_PROXY, value: "localhost,127.0.0.1,::1"}
        - {name: no_proxy, value: "localhost,127.0.0.1,::1"}
        - {name: NODE_USE_ENV_PROXY, value: "1"}
        - {name: GIT_HTTP_PROXY_AUTHMETHOD, value: "basic"}
        - name: JAVA_TOOL_OPTIONS
          value: >-
            -Dhttp.proxyHost=$(GUARD_SERVICE_HOST) -Dhttp.proxyPort=3128
            -Dhttps.proxyHost=$(GUARD_SERVICE_HOST) -Dhttps.proxyPort=3128
