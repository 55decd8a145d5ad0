"""A real Kubernetes control plane on loopback. It has no nodes, so pods are admitted and never run."""

import json
import secrets
import subprocess

import yaml

from support.certificates import CertificateAuthority
from support.cluster import find_free_port
from support.servers import ROOT, require_program, wait_until

DEPLOY = ROOT / "deploy"


def build_manifest(name):
    """The objects of a kustomization, by kind and name."""
    output = subprocess.check_output([require_program("kubectl"), "kustomize", DEPLOY / name], timeout=60)
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(output)}


class ControlPlane:
    def __init__(self, directory):
        self._directory, self._config, self._processes = directory, directory / "kubeconfig", []

    def start(self):
        directory, token, port = self._directory, secrets.token_hex(16), find_free_port()
        clients, peers = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
        authority = CertificateAuthority(directory, "cluster")
        cert, key = authority.issue("apiserver")
        (directory / "tokens").write_text(f"{token},tester,1,system:masters\n")
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(authority.file)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.write_text(json.dumps(config))

        self._start_program(
            "etcd",
            data_dir=directory / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        self._start_program(
            "kube-apiserver",
            etcd_servers=clients,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            endpoint_reconciler_type="none",
            tls_cert_file=cert,
            tls_private_key_file=key,
            token_auth_file=directory / "tokens",
            authorization_mode="RBAC",
            service_cluster_ip_range="10.0.0.0/24",
            service_account_issuer="test",
            service_account_key_file=cert,
            service_account_signing_key_file=key,
        )
        wait_until(self._is_ready, 120)
        self._start_program(
            "kube-controller-manager",
            kubeconfig=self._config,
            secure_port=0,
            leader_elect="false",
            horizontal_pod_autoscaler_sync_period="1s",
            controllers="deployment,replicaset,job,serviceaccount,disruption,horizontalpodautoscaling",
        )

    def _start_program(self, name, **flags):
        command = [require_program(name), *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())]
        with (self._directory / "log").open("a") as log:
            self._processes.append(subprocess.Popen(command, stdout=log, stderr=log))

    def _is_ready(self):
        assert all(process.poll() is None for process in self._processes), (self._directory / "log").read_text()[-3000:]
        return self.run("get", "--raw=/readyz").returncode == 0

    def run(self, *arguments, manifest=None):
        command = [
            require_program("kubectl"),
            f"--kubeconfig={self._config}",
            f"--cache-dir={self._directory}/cache",
            *arguments,
        ]
        return subprocess.run(command, input=json.dumps(manifest), capture_output=True, text=True, timeout=60)

    def kubectl(self, *arguments, manifest=None):
        result = self.run("--warnings-as-errors", *arguments, manifest=manifest)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, namespace, kind, *arguments):
        return json.loads(self.kubectl("get", kind, "-n", namespace, "-o", "json", *arguments))["items"]

    def create_restricted_namespace(self, name):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        manifest = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        self.kubectl("create", "-f", "-", manifest=manifest)
        wait_until(lambda: self.get(name, "serviceaccounts"), 60)
        return name

    def stop(self):
        for process in reversed(self._processes):
            process.kill()
            process.wait()
