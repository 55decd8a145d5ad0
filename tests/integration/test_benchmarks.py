"""The benchmark scripts match the current code. Nothing here checks a rate."""

import ast
import importlib
import json
import os
import subprocess
import sys
from importlib.util import find_spec

from support.servers import ROOT

BENCHMARKS = ROOT / "benchmarks"


def test_every_name_imported_from_feedline_exists():
    """Includes the imports inside functions, which only a full benchmark run executes."""
    paths = [path for path in (*BENCHMARKS.glob("*.py"), *BENCHMARKS.glob("*/*.py")) if path.parent.name != "data"]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("feedline")]
    assert imports
    for node in imports:
        if node.module == "feedline.torch" and not find_spec("torch"):
            continue
        names = [alias.name for alias in node.names]
        module = importlib.__import__(node.module, fromlist=names)
        assert [name for name in names if not hasattr(module, name)] == [], node.module


def test_one_timing_prints_a_result():
    command = [sys.executable, "run.py", "--one", "range", "feedline_shm", "", "sync"]
    environment = os.environ | {"WARM_UP_SECONDS": "0", "TIMED_SECONDS": "0.01"}
    output = subprocess.check_output(command, cwd=BENCHMARKS, env=environment, timeout=200)
    assert json.loads(output).keys() == {"rate", "cpu_us_per_batch"}
