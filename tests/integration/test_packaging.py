import json
import subprocess
import sys

from support.servers import ROOT


def test_client_imports_only_grpc_protobuf_and_numpy(tmp_path):
    code = (
        "import sys, json; before = set(sys.modules); import feedline; print(json.dumps([*set(sys.modules) - before]))"
    )
    modules = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    packages = {name.partition(".")[0] for name in modules} - set(sys.stdlib_module_names)
    third_party = {name for name in packages if not name.startswith(("_", "cython", "grpc"))}
    assert third_party <= {"feedline", "google", "numpy", "typing_extensions"}


def test_cli_names_missing_extra():
    code = f"import sys; sys.path[:0] = {[str(ROOT / 'server')]}; sys.modules['numba'] = None\n"
    result = subprocess.run(
        [sys.executable, "-c", code + "import feedline_server.cli as cli; cli.main()"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "numba not found" in result.stderr
    assert "[server]" in result.stderr
