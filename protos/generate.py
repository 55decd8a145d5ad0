"""Generates the message classes under client/feedline/v1. Run it with `make protos`.

The generator is deliberately the oldest that has builds for Python 3.14 (grpcio-tools 1.75.1). Its output runs on every
protobuf runtime from 6.31.1 on, so the client is compatible with the version that a trainer's other packages pin.
"""

import subprocess
import sys
from pathlib import Path

proto_directory = Path(__file__).parent
output_directory = proto_directory.parent / "client"
files = sorted(str(path.relative_to(proto_directory)) for path in proto_directory.glob("feedline/v1/*.proto"))
options = [f"-I{proto_directory}", f"--python_out={output_directory}", f"--pyi_out={output_directory}"]
subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *files], check=True)
