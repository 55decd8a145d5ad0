apiVersion: v1
kind: ServiceAccount  # For a cloud's workload identity. It needs no Kubernetes permissions.
metadata:
  name: feedline
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: feedline
spec:  # The autoscaler owns `replicas`.
  selector:
    matchLabels: {app.kubernetes.io/name: feedline}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: feedline}
    spec:
      serviceAccountName: feedline
      enableServiceLinks: false
      securityContext:
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {app.kubernetes.io/name: feedline}
      containers:
      - name: feedline
        image: feedline
        args:
        - serve
        - /pipelines
        - --listen=0.0.0.0:7311
        - --bulk-port=7313
        - --probe-listen=0.0.0.0:7312
        - --log-format=json
        - --tls-cert=/secrets/tls/tls.crt
        - --tls-key=/secrets/tls/tls.key
        - --token-file=/secrets/tokens/read
        - --admin-token-file=/secrets/tokens/admin
        - --cache-dir=/tmp
        # The kubelet does not count the caches' unlinked files, so these sizes must fit the ephemeral storage below.
        - --disk-cache-bytes=8GiB
        - --bucket-cache-bytes=4GiB
        envFrom:
        - secretRef: {name: feedline-bucket}
        env:
        # Referenced explicitly, so that a pod fails to start without it instead of using a local store.
        - name: FEEDLINE_STORE
          valueFrom:
            secretKeyRef: {name: feedline-bucket, key: FEEDLINE_STORE}
        ports:
        - {name: grpc, containerPort: 7311}
        - {name: bulk, containerPort: 7313}
        - {name: probes, containerPort: 7312}
        startupProbe:
          httpGet: {path: /readyz, port: probes}
          periodSeconds: 2
          failureThreshold: 300
        readinessProbe:
          httpGet: {path: /readyz, port: probes}
          periodSeconds: 5
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {path: /healthz, port: probes}
          periodSeconds: 20
          timeoutSeconds: 15
        lifecycle:
          preStop:  # Lets the Service remove this endpoint before the pod's clients reconnect.
            sleep: {seconds: 5}
        resources:  # --threads follows the CPU limit, and --workers is one for each 16 CPUs and 8Gi.
          requests: {cpu: "4", memory: 8Gi, ephemeral-storage: 22Gi}
          limits: {cpu: "4", memory: 8Gi, ephemeral-storage: 22Gi}
        securityContext:
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
        volumeMounts:  # Whole volumes: a subPath would not follow a rotated Secret.
        - {name: pipelines, mountPath: /pipelines, readOnly: true}
        - {name: tls, mountPath: /secrets/tls, readOnly: true}
        - {name: tokens, mountPath: /secrets/tokens, readOnly: true}
        - {name: scratch, mountPath: /tmp}
      volumes:
      - {name: pipelines, configMap: {name: feedline-pipelines}}
      - {name: tls, secret: {secretName: feedline-tls, defaultMode: 0440}}
      - {name: tokens, secret: {secretName: feedline-tokens, defaultMode: 0440}}
      - {name: scratch, emptyDir: {sizeLimit: 22Gi}}
