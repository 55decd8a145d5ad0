apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 6
  podReplacementPolicy: Failed  # A new pod waits until the old one has released the store's volume.
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        # One user for both containers: only the socket's owner can connect to it.
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
      - name: feedline
        image: feedline
        restartPolicy: Always  # Makes it a sidecar: it starts before the trainer and stops after it.
        args:
        - serve
        - /pipelines
        - --listen=unix:/run/feedline/feedline.sock
        - --listen=127.0.0.1:7311  # For grpcurl, through kubectl port-forward.
        - --probe-listen=0.0.0.0:7312
        - --store=/var/lib/feedline
        - --shm-dir=/dev/shm
        - --shm-bytes=1GiB
        - --cache-dir=/tmp
        # The kubelet does not count the caches' unlinked files, so these sizes must fit the ephemeral storage below.
        - --disk-cache-bytes=8GiB
        - --bucket-cache-bytes=4GiB
        ports:
        - {name: probes, containerPort: 7312}
        startupProbe:  # The trainer starts once this passes.
          httpGet: {path: /readyz, port: probes}
          periodSeconds: 1
          failureThreshold: 600
        livenessProbe:
          httpGet: {path: /healthz, port: probes}
          periodSeconds: 20
          timeoutSeconds: 15
        resources:  # --threads follows the CPU limit, and --workers is one for each 16 CPUs and 8Gi.
          requests: {cpu: "2", memory: 6Gi, ephemeral-storage: 22Gi}
          limits: {cpu: "2", memory: 6Gi, ephemeral-storage: 22Gi}
        securityContext:
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: socket, mountPath: /run/feedline}
        - {name: memory, mountPath: /dev/shm}
        - {name: pipelines, mountPath: /pipelines, readOnly: true}
        - {name: store, mountPath: /var/lib/feedline}
        - {name: scratch, mountPath: /tmp}
      containers:
      - name: trainer
        image: feedline
        command: [python, /script/train.py]
        env:
        - {name: FEEDLINE_SERVER, value: "unix:/run/feedline/feedline.sock"}
        resources:
          requests: {cpu: "1", memory: 1Gi, ephemeral-storage: 1Gi}
          limits: {ephemeral-storage: 1Gi}  # The pod's limit is the sum of its containers'.
        securityContext:
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
        volumeMounts:
        - {name: socket, mountPath: /run/feedline}
        - {name: memory, mountPath: /dev/shm}
        - {name: script, mountPath: /script, readOnly: true}
      volumes:
      - {name: socket, emptyDir: {}}
      - {name: memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
      - {name: scratch, emptyDir: {sizeLimit: 22Gi}}
      - {name: pipelines, configMap: {name: train-pipelines}}
      - {name: script, configMap: {name: train-script}}
      - {name: store, persistentVolumeClaim: {claimName: train-store}}
