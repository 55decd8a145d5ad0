"""The systems that are timed.

Each module defines `measure_throughput(workload, build, variant)`, which runs in a separate process.
"""

import importlib
from types import ModuleType
from typing import NamedTuple


class Contestant(NamedTuple):
    title: str
    #: The key of its pipelines in `Workload.builders`.
    framework: str
    #: The ways to run any pipeline. Only a peer's fastest variant is reported, but all of Feedline's are.
    variants: tuple[str, ...] = ("",)
    is_peer: bool = True
    in_peers_environment: bool = True
    #: The module that runs it, unless that has the contestant's name.
    module: str = ""


CONTESTANTS = {
    "feedline_tcp": Contestant("Feedline", "feedline", ("async", "sync"), is_peer=False, in_peers_environment=False),
    "feedline_shm": Contestant(
        "Feedline over shared memory", "feedline", ("async", "sync"), is_peer=False, in_peers_environment=False
    ),
    "feedline_far": Contestant(
        "Feedline, 20 ms round trip", "feedline_far", ("async", "sync"), is_peer=False, in_peers_environment=False
    ),
    "tf_service_far": Contestant("tf.data service, 20 ms round trip", "tf_far", ("1", "64", "256", "1024")),
    "tf_service": Contestant("tf.data service", "tf", ("plain", "compressed", "untuned")),
    "tf_local": Contestant("tf.data in the trainer", "tf", ("plain", "prefetch")),
    "ray_data": Contestant("Ray Data", "ray"),
    "torch_loader": Contestant("PyTorch DataLoader", "torch", ("worker a core", "spare worker")),
    "grain_local": Contestant("Grain", "grain", ("plain", "processes")),
    "spdl": Contestant("SPDL", "spdl", module="plain_loop"),
    "litdata": Contestant("litdata", "litdata", module="plain_loop"),
    "plain_loop": Contestant("A plain loop", "plain", in_peers_environment=False),
}


def import_contestant(name: str) -> ModuleType:
    return importlib.import_module(f"contestants.{CONTESTANTS[name].module or name}")
