"""The commands of the containers in deploy/, run as their pods' user on a read-only root file system.

They listen on the manifests' fixed ports, so these tests rely on `--dist=loadfile` to run in one process.
"""

import itertools
import os
import re
import secrets
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

import feedline as fl
from support import functions
from support.certificates import CertificateAuthority
from support.kube import DEPLOY, build_manifest
from support.pods import Pod, get_image_instruction
from support.servers import require_program
from support.values import flatten_batches, to_python

pytestmark = pytest.mark.timeout(900)

METRICS_URL = "http://127.0.0.1:7312/metrics"


@pytest.fixture(scope="module")
def kernel_cache_directory(tmp_path_factory):
    """Runs the image's last build step. With FEEDLINE_KERNEL_DIR, as in CI, that finds the kernels compiled."""
    directory = Path(os.environ.get("FEEDLINE_KERNEL_DIR") or tmp_path_factory.mktemp("kernels"))
    (code,) = re.findall(r'^RUN python -c "(.*)"', (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"FEEDLINE_KERNEL_DIR": str(directory)}, check=True)
    directory.chmod(0o755)
    return directory


@pytest.fixture
def make_pod(tmp_path, kernel_cache_directory):
    pods, pod_indices = [], itertools.count()

    def create_pod(template, objects, secrets=None):
        pods.append(
            Pod(
                template["spec"],
                objects,
                secrets,
                tmp_path / f"pod{next(pod_indices)}",
                tmp_path,
                kernel_cache_directory,
            )
        )
        return pods[-1]

    yield create_pod
    for pod in pods:
        pod.stop()


@pytest.fixture
def authority(tmp_path):
    return CertificateAuthority(tmp_path, "authority")


@pytest.fixture
def secret_data(authority, s3, bucket):
    """The contents of the Secrets that docs/deployment.md and docs/ray.md require."""
    cert, key = authority.issue("feedline")
    return {
        "feedline-tls": {"tls.crt": cert.read_text(), "tls.key": key.read_text()},
        "feedline-tokens": {"read": secrets.token_hex(32), "admin": secrets.token_hex(32)},
        "feedline-bucket": {"FEEDLINE_STORE": f"{bucket}/store", **s3.env},
        "feedline-ray": {"token": secrets.token_hex(32)},
    }


def create_client(authority, token):
    return fl.Client("127.0.0.1:7311", tls_ca=authority.file, token=token, reconnect_timeout=120)


def test_sidecar_serves_trainer_and_replacement_pod_resumes(make_pod):
    objects = build_manifest("sidecar")
    for expected in ("starting\nread 100000 rows\n", "resuming\nread 0 rows\n"):
        pod = make_pod(objects["Job", "train"]["spec"]["template"], objects)
        sidecar = pod.start(*pod.spec["initContainers"]).wait_for("startupProbe")
        assert pod.start(*pod.spec["containers"]).wait() == (0, expected)
        assert sidecar.passes("livenessProbe")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(METRICS_URL) as metrics:
            assert (b'transport="shared_memory"' in metrics.read()) == expected.startswith("starting")
        assert f"{sidecar.process.uids().effective}:{sidecar.process.gids().effective}" == get_image_instruction("USER")
        grpcurl = [require_program("grpcurl"), "-plaintext", "127.0.0.1:7311", "feedline.v1.Feedline/ListDatasets"]
        assert '"name": "train"' in subprocess.check_output(grpcurl, text=True, timeout=30)
        status, log = sidecar.terminate()
        assert (status, len(log.splitlines())) == (0, 1), log


def test_pod_compiles_no_kernel(make_pod):
    objects = build_manifest("sidecar")
    pod = make_pod(objects["Job", "train"]["spec"]["template"], objects)
    code = "import feedline_server.vision.decoding, feedline_server.kernels.jit as jit; print(jit.count_cache_misses())"
    overrides = {"command": ["python", "-c", code], "args": []}
    assert pod.start(pod.spec["initContainers"][0] | overrides).wait() == (0, "0\n")


def test_default_thread_count_follows_cpu_limit(make_pod):
    objects = build_manifest("sidecar")
    pod = make_pod(objects["Job", "train"]["spec"]["template"], objects)
    command = ["python", "-c", "from feedline_server.common.settings import Settings; print(Settings().threads)"]
    overrides = {"command": command, "args": [], "resources": {"limits": {"cpu": "0.5"}}}
    assert pod.start(pod.spec["initContainers"][0] | overrides).wait() == (0, "1\n")


def test_replica_requires_tokens_and_its_replacement_resumes_from_snapshot(make_pod, secret_data, authority):
    objects = build_manifest("service")

    def start_replica():
        pod = make_pod(objects["Deployment", "feedline"]["spec"]["template"], objects, secret_data)
        return pod.start(*pod.spec["containers"]).wait_for("startupProbe")

    replica = start_replica()
    assert replica.passes("readinessProbe")
    assert replica.passes("livenessProbe")
    with create_client(authority, None) as anonymous_client, pytest.raises(fl.UnauthenticatedError):
        anonymous_client.list()
    with create_client(authority, secret_data["feedline-tokens"]["read"]) as client:
        with pytest.raises(fl.PermissionDeniedError):
            client.delete("train")
        with client.stream("train", consumer="trainer") as stream:
            first_rows = flatten_batches(itertools.islice(stream, 10))
            stream.commit()
        assert client.connection.has_used_bulk
        assert replica.terminate()[0] == 0
        start_replica()
        assert sorted(first_rows + flatten_batches(client.stream("train", consumer="trainer"))) == list(range(100_000))


def test_ray_overlay_replica_runs_plugin_on_head_pod(make_pod, secret_data, authority, local):
    objects = build_manifest("ray")
    group = objects["RayCluster", "feedline-ray"]["spec"]["headGroupSpec"]
    head = make_pod(group["template"], objects, secret_data)
    # KubeRay builds the command from rayStartParams. There are no worker pods here, so the head gets a CPU.
    parameters = group["rayStartParams"] | {"num-cpus": 1, "object-store-memory": 10**8, "node-ip-address": "127.0.0.1"}
    command = ["ray", "start", "--head", "--block", *(f"--{name}={value}" for name, value in parameters.items())]
    ray = head.start(head.spec["containers"][0] | {"command": command}).wait_for("readinessProbe")
    assert ray.passes("livenessProbe")

    secret_data["feedline-bucket"]["FEEDLINE_PLUGIN"] = functions.__file__
    pod = make_pod(objects["Deployment", "feedline"]["spec"]["template"], objects, secret_data)
    pod.start(*pod.spec["containers"]).wait_for("startupProbe")
    with create_client(authority, secret_data["feedline-tokens"]["admin"]) as client:
        client.create("noisy", ds := fl.range(20).apply("noise"))
        assert [to_python(row) for row in client.stream("noisy")] == local.read(ds)
