"""The `feedline` command."""

import importlib.util
import os
import sys

_SERVER_MODULES = ("typer", "rich", "yaml", "numba", "pyarrow", "grpc_health", "grpc_reflection", "prometheus_client")


def main() -> None:
    if missing := [name for name in _SERVER_MODULES if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"The feedline command needs the server extra ({', '.join(missing)} not found). "
            "In a checkout of Feedline, run: pip install '.[server]'"
        )
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's log would duplicate the errors that the command reports.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from feedline_server.cli.app import run

    run()
