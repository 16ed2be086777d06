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
          # Left out, it is chosen once, by the first tag applied, and `latest` would make it Always for good.
          imagePullPolicy: IfNotPresent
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
  name: guard
  labels: {app.kubernetes.io/name: egressguard}
spec:
  selector: {app.kubernetes.io/name: egressguard}
  # The list behind `why` belongs to one replica, as do limits without a store. So a pod keeps to one.
  sessionAffinity: ClientIP
  ports:
    - {name: proxy, port: 3128, targetPort: proxy}
---
# Headless, so that its name gives every replica: each has counters of its own.
apiVersion: v1
kind: Service
metadata:
  name: guard-metrics
  labels: {app.kubernetes.io/name: egressguard}
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9750"
    prometheus.io/path: /metrics
spec:
  clusterIP: None
  # A guard that cannot write its log is not ready, and that is when its metrics matter.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: egressguard}
  ports:
    - {name: metrics, port: 9750, targetPort: admin}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: guard
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: egressguard}
