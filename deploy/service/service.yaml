apiVersion: v1
kind: Service
metadata:
  name: feedline
spec:
  selector: {app.kubernetes.io/name: feedline}
  ports:  # Clients use the bulk port only if both ports have the same numbers here as in the pod.
  - {name: tls, port: 7311, targetPort: grpc}
  - {name: tls-bulk, port: 7313, targetPort: bulk}
