apiVersion: apps/v1
kind: Deployment
metadata:
  name: guard
spec:
  template:
    spec:
      containers:
        - name: guard
          env:
            - name: STORE_PASSWORD
              valueFrom:
                secretKeyRef: {name: store, key: password}
            - {name: EGRESSGUARD_STORE, value: "redis://:$(STORE_PASSWORD)@store:6379"}
