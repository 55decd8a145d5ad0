apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: feedline-ray
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # Every block passes through the head, so it runs no tasks.
      include-dashboard: "false"
    template:
      spec:
        automountServiceAccountToken: false
        securityContext: &pod-security
          runAsUser: 65532
          runAsGroup: 65532
          fsGroup: 65532
          runAsNonRoot: true
          seccompProfile: {type: RuntimeDefault}
        containers:
        - name: ray
          image: feedline
          env: &env
          - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
          # With gRPC's fork handlers enabled, the process that the head starts for each client can crash at startup.
          - {name: GRPC_ENABLE_FORK_SUPPORT, value: "0"}
          - {name: RAY_AUTH_MODE, value: token}
          - name: RAY_AUTH_TOKEN
            valueFrom:
              secretKeyRef: {name: feedline-ray, key: token}
          ports:
          - {name: gcs-server, containerPort: 6379}
          - {name: client, containerPort: 10001}
          # KubeRay's own probes need wget and the dashboard, which the image lacks.
          readinessProbe:
            tcpSocket: {port: 10001}
          livenessProbe:
            tcpSocket: {port: 6379}
            initialDelaySeconds: 60
          resources:
            requests: {cpu: "4", memory: 8Gi, ephemeral-storage: 4Gi}
            limits: {memory: 8Gi}
          securityContext: &container-security
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
          - {name: scratch, mountPath: /tmp}
          - {name: memory, mountPath: /dev/shm}
        volumes: &volumes
        - {name: scratch, emptyDir: {}}
        - {name: memory, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
  workerGroupSpecs:
  - groupName: stages
    replicas: 4
    minReplicas: 1
    maxReplicas: 64
    rayStartParams:
      node-manager-port: "6380"
    template:
      spec:
        automountServiceAccountToken: false
        securityContext: *pod-security
        containers:
        - name: ray
          image: feedline
          env: *env
          readinessProbe:
            tcpSocket: {port: 6380}
          livenessProbe:
            tcpSocket: {port: 6380}
            initialDelaySeconds: 60
          resources:
            requests: {cpu: "8", memory: 16Gi, ephemeral-storage: 4Gi}
            limits: {cpu: "8", memory: 16Gi}
          securityContext: *container-security
          volumeMounts: *mounts
        volumes: *volumes
