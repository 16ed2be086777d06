apiVersion: apps/v1
kind: Deployment
metadata:
  name: guard
spec:
  template:
    spec:
      containers:
        - name: guard
          volumeMounts:
            - {name: ca, mountPath: /var/lib/egressguard/ca-key.pem, subPath: ca-key.pem, readOnly: true}
      volumes:
        # 288 is mode 0440. The guard refuses a key that others can read.
        - {name: ca, secret: {secretName: ca, defaultMode: 288}}
