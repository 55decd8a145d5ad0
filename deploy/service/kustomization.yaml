# Replicas behind a Service, with TLS, tokens and a store in a bucket.
# It needs the Secrets feedline-tls, feedline-tokens and feedline-bucket. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- deployment.yaml
- service.yaml
- scaling.yaml
- network-policy.yaml
configMapGenerator:
- name: feedline-pipelines
  files: [pipelines/train.yaml]
images:
- {name: feedline, newTag: 0.4.0}
