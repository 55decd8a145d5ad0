"""The manifests in deploy/, applied to a real API server that enforces the restricted pod-security level."""

import pytest

from support.kube import DEPLOY, ControlPlane, build_manifest
from support.manual import PROJECT
from support.servers import wait_until

#: Replaces KubeRay's definition, and validates nothing. The pod templates of a RayCluster are checked separately.
RAY_CLUSTER_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "rayclusters.ray.io"},
    "spec": {
        "group": "ray.io",
        "scope": "Namespaced",
        "names": {"kind": "RayCluster", "plural": "rayclusters"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    control_plane = ControlPlane(tmp_path_factory.mktemp("kube"))
    try:
        control_plane.start()
        yield control_plane
    finally:
        control_plane.stop()


def apply_kustomization(kube, name):
    kube.kubectl("apply", "-n", kube.create_restricted_namespace(name), "--validate=strict", "-k", DEPLOY / name)


def build_pod_manifest(spec, name):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def select_pods(kube, namespace, labels):
    return kube.get(namespace, "pods", "-l", ",".join(f"{key}={value}" for key, value in labels.items()))


def test_pod_without_security_context_is_rejected(kube):
    spec = build_manifest("sidecar")["Job", "train"]["spec"]["template"]["spec"]
    del spec["initContainers"][0]["securityContext"]
    result = kube.run(
        "create",
        "-n",
        kube.create_restricted_namespace("insecure"),
        "-f",
        "-",
        manifest=build_pod_manifest(spec, "insecure"),
    )
    assert result.returncode == 1
    assert 'violates PodSecurity "restricted' in result.stderr


def test_job_creates_pod_with_native_sidecar(kube):
    apply_kustomization(kube, "sidecar")
    wait_until(lambda: kube.get("sidecar", "pods"))
    (pod,) = kube.get("sidecar", "pods")
    (sidecar,) = pod["spec"]["initContainers"]
    assert (sidecar["restartPolicy"], sidecar["startupProbe"]["httpGet"]["path"]) == ("Always", "/readyz")
    object_names = {item["metadata"]["name"] for item in kube.get("sidecar", "configmaps,persistentvolumeclaims")}
    volumes = pod["spec"]["volumes"]
    assert object_names == {
        *(item["configMap"]["name"] for item in volumes if "configMap" in item),
        *(item["persistentVolumeClaim"]["claimName"] for item in volumes if "persistentVolumeClaim" in item),
    }


def test_service_has_three_replicas_that_match_every_selector(kube):
    apply_kustomization(kube, "service")
    # The autoscaler scales up to three pods, and the disruption controller counts them.
    wait_until(lambda: kube.get("service", "poddisruptionbudgets")[0]["status"]["expectedPods"] == 3, 60)
    wait_until(lambda: len(kube.get("service", "pods")) == 3)
    service, policy = (kube.get("service", kind)[0]["spec"] for kind in ("services", "networkpolicies"))
    assert len(select_pods(kube, "service", policy["podSelector"]["matchLabels"])) == 3
    pod, _, _ = select_pods(kube, "service", service["selector"])
    ports = {item["name"]: item["containerPort"] for item in pod["spec"]["containers"][0]["ports"]}
    assert [ports[item["targetPort"]] for item in service["ports"]] == [ports["grpc"], ports["bulk"]]
    assert [item["port"] for item in service["ports"]] == [ports["grpc"], ports["bulk"]]
    assert f"--bulk-port={ports['bulk']}" in pod["spec"]["containers"][0]["args"]
    allowed_ports = [[item["port"] for item in rule["ports"]] for rule in policy["ingress"]]
    assert allowed_ports == [[ports["grpc"], ports["bulk"]], [ports["probes"]]]


def test_ray_overlay_applies_and_its_pods_are_admitted(kube):
    kube.kubectl("create", "-f", "-", manifest=RAY_CLUSTER_CRD)
    kube.kubectl("wait", "--for=condition=Established", "crd/rayclusters.ray.io")
    apply_kustomization(kube, "ray")
    wait_until(lambda: kube.get("ray", "pods"))
    cluster = kube.get("ray", "rayclusters")[0]["spec"]
    for index, group in enumerate([cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]):
        manifest = build_pod_manifest(group["template"]["spec"], f"ray-{index}")
        kube.kubectl("create", "-n", "ray", "--validate=strict", "-f", "-", manifest=manifest)
    assert {pod["spec"]["containers"][0]["image"] for pod in kube.get("ray", "pods")} == {
        f"feedline:{PROJECT['version']}-ray"
    }
