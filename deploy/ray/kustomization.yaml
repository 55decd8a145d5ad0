# The replicated service, with its compute-intensive nodes on a KubeRay cluster.
# It needs the KubeRay operator, the service's Secrets and the Secret feedline-ray. See docs/ray.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../service
- cluster.yaml
- network-policy.yaml
patches:
- path: executor.yaml
images:  # One image for server, head and workers, built with ray added to the EXTRAS of deploy/Dockerfile.
- {name: feedline, newTag: 0.4.0-ray}
