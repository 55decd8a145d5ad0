apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: feedline
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: feedline}
  policyTypes: [Ingress]
  ingress:
  - from:
    - podSelector:
        matchLabels: {feedline-client: "true"}
    ports:
    - {port: 7311}
    - {port: 7313}
  - from:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
    ports:
    - {port: 7312}
