# A training Job with Feedline as a native sidecar. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- job.yaml
- store.yaml
configMapGenerator:
- name: train-pipelines
  files: [pipelines/train.yaml]
- name: train-script
  files: [train.py]
images:
- {name: feedline, newTag: 0.4.0}
