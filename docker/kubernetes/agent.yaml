# An example to copy from. It needs the ConfigMap `guard` of docs/kubernetes.md.
#
# agent --loopback--> relay --the Service, with the pod's token--> guard
apiVersion: v1
kind: Pod
metadata:
  name: agent
  namespace: agents
spec:
  serviceAccountName: agent
  automountServiceAccountToken: false
  enableServiceLinks: false
  # Look-ups fail at once, where the cluster's resolver, which is out of reach, would make them hang.
  dnsPolicy: None
  dnsConfig:
    nameservers: [127.0.0.1]
  securityContext:
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    # Kubernetes replaces the token before it expires, and a variable cannot change. So the relay sends it.
    - name: relay
      image: registry.example.com/egressguard:0.3.0
      restartPolicy: Always
      command: [sh, -ec]
      args:
        - |
          egressguard relay --export /tools/relay
          egressguard verify --export /tools/verify
          # If the pod can reach the API server, its network is open. The relay then exits, and the agent waits.
          exec egressguard relay --guard "$GUARD" --token-file /token/token \
            --canary "$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT"
      env:
        - name: GUARD
          valueFrom:
            configMapKeyRef: {name: guard, key: address}
      startupProbe:
        # Listening on 127.0.0.1:3128? The agent starts after that.
        exec: {command: [grep, -q, "0100007F:0C38 00000000:0000 0A", /proc/net/tcp]}
        periodSeconds: 1
        timeoutSeconds: 5
        failureThreshold: 60
      resources:
        requests: {cpu: 10m, memory: 32Mi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: token, mountPath: /token, readOnly: true}
        - {name: tools, mountPath: /tools}
  containers:
    - name: agent
      image: python:3.13-slim
      command: [sleep, infinity]
      securityContext:
        allowPrivilegeEscalation: false
        # A NetworkPolicy covers TCP, UDP and SCTP. Raw sockets could speak the rest.
        capabilities: {drop: [NET_RAW]}
      volumeMounts:
        - {name: tools, mountPath: /run/egressguard/bin, readOnly: true}
      # The table of `egressguard env`.
      env:
        - {name: HTTPS_PROXY, value: "http://127.0.0.1:3128"}
        - {name: https_proxy, value: "http://127.0.0.1:3128"}
        - {name: HTTP_PROXY, value: "http://127.0.0.1:3128"}
        - {name: http_proxy, value: "http://127.0.0.1:3128"}
        - {name: NO_PROXY, value: "localhost,127.0.0.1,::1"}
        - {name: no_proxy, value: "localhost,127.0.0.1,::1"}
        - {name: NODE_USE_ENV_PROXY, value: "1"}
        - {name: GIT_HTTP_PROXY_AUTHMETHOD, value: "basic"}
        - {name: GIT_SSH_COMMAND, value: "ssh -o 'ProxyCommand=/run/egressguard/bin/relay --stdio %h:%p'"}
        - name: JAVA_TOOL_OPTIONS
          value: >-
            -Dhttp.proxyHost=127.0.0.1 -Dhttp.proxyPort=3128
            -Dhttps.proxyHost=127.0.0.1 -Dhttps.proxyPort=3128
  volumes:
    - {name: tools, emptyDir: {}}
    - name: token
      projected:
        sources:
          # After the colon comes the client's name in the policy. The API server refuses this audience.
          - serviceAccountToken: {path: token, audience: "egressguard:agents", expirationSeconds: 21600}
