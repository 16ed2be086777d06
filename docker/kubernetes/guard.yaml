apiVersion: apps/v1
kind: Deployment
metadata:
  name: guard
spec:
  replicas: 2
  strategy:
    # A guard does not start on a bad policy, so the old ones must stay until a new one is ready.
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: egressguard}
  template:
    metadata:
      labels: {app.kubernetes.io/name: egressguard}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: egressguard}
      containers:
        - name: guard
          image: egressguard
          args:
            - serve
            - --policy=/etc/egressguard/policy.yaml
            - --state=/var/lib/egressguard
            # On an IPv6 cluster, write [::] for both.
            - --listen=0.0.0.0:3128
            - --admin=0.0.0.0:9750
            - --log=-
            - --limit=drain_timeout=30s
          ports:
            - {name: proxy, containerPort: 3128}
            - {name: admin, containerPort: 9750}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
          # Not /healthz, which also fails while the log is unwritable. A restart would not mend that.
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            periodSeconds: 20
            timeoutSeconds: 10
          lifecycle:
            # New connections keep coming until every node has learnt that this pod is going.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # No subPath: a file mounted that way never changes.
            - {name: policy, mountPath: /etc/egressguard, readOnly: true}
            - {name: state, mountPath: /var/lib/egressguard}
      volumes:
        - {name: policy, configMap: {name: policy}}
        - {name: state, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  # Pods get its address in GUARD_SERVICE_HOST, so they need no DNS.
  name: guard
spec:
  selector: {app.kubernetes.io/name: egressguard}
  # Upload limits and the list behind `why` belong to one replica, so a pod keeps to one.
  sessionAffinity: ClientIP
  ports:
    - {name: proxy, port: 3128, targetPort: proxy}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: guard
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: egressguard}
