apiVersion: apps/v1
kind: Deployment
metadata:
  name: feedline
spec:
  template:
    spec:
      containers:
      - name: feedline
        env:
        - {name: FEEDLINE_EXECUTOR, value: "ray://feedline-ray-head-svc:10001"}
        - {name: RAY_AUTH_MODE, value: token}
        - name: RAY_AUTH_TOKEN
          valueFrom:
            secretKeyRef: {name: feedline-ray, key: token}
