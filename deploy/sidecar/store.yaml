# Datasets, snapshots and the rows of cache(), which must outlive the pod.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: train-store
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
