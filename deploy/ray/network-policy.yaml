# Any client that can reach Ray and has its token can run arbitrary code on the cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: feedline-ray
spec:
  podSelector:
    matchLabels: {ray.io/cluster: feedline-ray}
  policyTypes: [Ingress]
  ingress:
  - from:
    - podSelector:
        matchLabels: {ray.io/cluster: feedline-ray}
  - from:
    - podSelector:
        matchLabels: {app.kubernetes.io/name: feedline}
    ports:
    - {port: 10001}
