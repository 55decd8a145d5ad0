"""Runs a manifest's containers without a container engine: their own commands, user, variables and volumes.

Bubblewrap gives each a read-only root in which this machine's Python replaces the image. They share the test's
network, as the containers of a pod do, so that must be a namespace with only loopback.
"""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support.cluster import require_no_network
from support.kube import DEPLOY
from support.servers import ROOT, require, require_program, wait_until


def get_image_instruction(name):
    (line,) = re.findall(rf"^{name} (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    return line


class Pod:
    """`objects` are a kustomization's, `secrets` are dicts by name, and claims last as long as `claims` does."""

    def __init__(self, spec, objects, secrets, directory, claims, kernel_cache_directory):
        require_no_network()
        require("a root account, which can become the pod's user,", os.geteuid() == 0)
        self.spec, self._objects, self._secrets, self._directory = spec, objects, secrets, directory
        self._security, self._kernel_cache_directory, self.containers = (
            spec["securityContext"],
            kernel_cache_directory,
            [],
        )
        self._cleanup = contextlib.ExitStack()
        directory.mkdir()
        self.volumes = {volume["name"]: self._create_volume(volume, claims) for volume in spec["volumes"]}
        (directory / "hosts").write_text("127.0.0.1 localhost feedline-ray-head-svc\n")

    def _create_volume(self, volume, claims):
        """Owned by root and the pod's fsGroup, as a kubelet leaves it."""
        claim = volume.get("persistentVolumeClaim")
        path = claims / claim["claimName"] if claim else self._directory / volume["name"]
        if (volume.get("emptyDir") or {}).get("medium") == "Memory":  # On a fairly full disk, no slot would be made.
            path = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        path.mkdir(exist_ok=True)
        os.chown(path, 0, self._security["fsGroup"])
        path.chmod(0o2770)
        if source := volume.get("configMap"):
            self._project_files(path, self._objects["ConfigMap", source["name"]]["data"], source)
        elif source := volume.get("secret"):
            self._project_files(path, self._secrets[source["secretName"]], source)
        return path

    def _project_files(self, path, files, source):
        """With the links by which a kubelet swaps all the files at once."""
        (path / "..first").mkdir()
        (path / "..data").symlink_to("..first")
        for name, text in files.items():
            (path / "..first" / name).write_text(text)
            (path / "..first" / name).chmod(source.get("defaultMode", 0o644))
            (path / name).symlink_to(f"..data/{name}")

    def _build_environment(self, container):
        # These variables locate the installation, and keep libraries from contacting other hosts.
        inherited = ["PYTHONPATH", "NO_GCE_CHECK", "AWS_EC2_METADATA_DISABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        environment = {name: os.environ[name] for name in inherited if name in os.environ}
        environment["PATH"] = f"{Path(sys.executable).parent}:/usr/bin:/bin"
        environment |= dict(pair.split("=") for pair in get_image_instruction("ENV").split())
        for source in container.get("envFrom", ()):
            environment |= self._secrets[source["secretRef"]["name"]]
        for item in container.get("env", ()):
            secret = item.get("valueFrom", {}).get("secretKeyRef")
            environment[item["name"]] = self._secrets[secret["name"]][secret["key"]] if secret else item["value"]
        return environment

    def _create_cgroup(self, container):
        """It shows the CPU limit, and enforces nothing."""
        cpus = container["resources"].get("limits", {}).get("cpu")
        (directory := self._directory / f"{container['name']}.cgroup").mkdir()
        (directory / "cpu.max").write_text(f"{round(float(cpus) * 100_000) if cpus else 'max'} 100000\n")
        return directory

    def start(self, container):
        assert container["securityContext"]["readOnlyRootFilesystem"]
        environment = self._build_environment(container)
        sandbox = [require_program("bwrap"), "--unshare-pid", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
        for path in ("/usr", "/bin", "/lib", "/lib64", "/etc", "/sys"):
            sandbox += ["--dir", path, "--ro-bind-try", path, path]
        sandbox += ["--ro-bind", self._directory / "hosts", "/etc/hosts", "--dir", "/tmp"]
        sandbox += ["--ro-bind", self._create_cgroup(container), "/sys/fs/cgroup"]
        for mount in container["volumeMounts"]:
            bind_flag = "--ro-bind" if mount.get("readOnly") else "--bind"
            sandbox += ["--dir", mount["mountPath"], bind_flag, self.volumes[mount["name"]], mount["mountPath"]]
        kernel_directory = environment["FEEDLINE_KERNEL_DIR"]
        sandbox += ["--dir", kernel_directory, "--ro-bind", self._kernel_cache_directory, kernel_directory]
        for path in (sys.base_prefix, sys.prefix, ROOT):  # After the volumes, since a checkout may be under /tmp.
            sandbox += ["--dir", path, "--ro-bind-try", path, path]
        sandbox += ["--remount-ro", "/", "--chdir", get_image_instruction("WORKDIR")]
        user = "--reuid={runAsUser} --regid={runAsGroup} --groups={fsGroup}".format(**self._security).split()
        command = [
            *container.get("command", json.loads(get_image_instruction("ENTRYPOINT"))),
            *container.get("args", ()),
        ]
        sandboxed_command = [
            *sandbox,
            require_program("setpriv"),
            *user,
            "--no-new-privs",
            "--bounding-set=-all",
            *command,
        ]
        self.containers.append(
            Container(container, sandboxed_command, environment, self._directory / f"{container['name']}.log")
        )
        return self.containers[-1]

    def stop(self):
        for container in self.containers:
            container.kill()
        self._cleanup.close()


class Container:
    def __init__(self, spec, command, environment, log):
        self.spec, self.log = spec, log
        with log.open("w") as output:
            self._sandbox = subprocess.Popen(command, env=environment, stdout=output, stderr=output)

    @property
    def process(self):
        """The command's own process, under the sandbox's first."""
        return psutil.Process(self._sandbox.pid).children()[0].children()[0]

    def passes(self, probe):
        assert self._sandbox.poll() is None, self.log.read_text()
        ports = {item["name"]: item["containerPort"] for item in self.spec.get("ports", ())}
        action = self.spec[probe].get("httpGet") or self.spec[probe]["tcpSocket"]
        # Not 127.0.0.1: a kubelet calls the pod's address, which a listener on that one alone would not answer.
        host = "127.0.0.2" if "path" in action else "127.0.0.1"
        connection = http.client.HTTPConnection(host, ports.get(action["port"], action["port"]), timeout=15)
        try:
            connection.connect()
            if "path" in action:
                connection.request("GET", action["path"])
            return "path" not in action or connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()

    def wait_for(self, probe):
        wait_until(lambda: self.passes(probe), 300)
        return self

    def wait(self):
        return self._sandbox.wait(120), self.log.read_text()

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        if self._sandbox.poll() is None:
            descendants = psutil.Process(self._sandbox.pid).children(recursive=True)
            self._sandbox.kill()
            self._sandbox.wait()
            psutil.wait_procs(descendants, 10)
