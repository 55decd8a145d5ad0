"""Each job of examples/jobs is killed on four ranks and resumed on three, on a server that was killed too."""

import json
import runpy
import subprocess
import sys

import pytest

from support.servers import ROOT, Server

EXAMPLES = ROOT / "examples/jobs"
#: The untrained losses are about 0.5, and 0.1 for segmentation.
MAX_LOSSES = {
    "captions": 0.01,
    "segmentation": 0.04,
    "speech": 0.05,
    "video": 0.01,
    "recommender": 0.2,
    "forecasting": 0.1,
}
STEP_COUNT = 30


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Returns the restarted server, and the directory with each killed job's last checkpoint."""
    directory = tmp_path_factory.mktemp("jobs")
    subprocess.run([sys.executable, EXAMPLES / "make_data.py", directory], check=True)
    server = Server(directory)
    for job in MAX_LOSSES:
        command = [sys.executable, EXAMPLES / "train.py", job, directory / job, f"--server={server.address}"]
        with subprocess.Popen([*command, "--ranks=4", f"--steps={STEP_COUNT}0"], stdout=subprocess.PIPE) as trainer:
            first_line = trainer.stdout.readline()
            trainer.kill()
        assert first_line.startswith(b"step 5:"), job
    server.restart()
    yield server, directory
    server.stop()


@pytest.mark.parametrize("job", MAX_LOSSES)
def test_killed_job_resumed_on_other_ranks_matches_uninterrupted_run(checkpoints, job, capsys):
    (server, directory), train_model = checkpoints, runpy.run_path(EXAMPLES / "train.py")["train_model"]
    steps = json.loads((directory / job).read_text())["step"] + STEP_COUNT - 5
    train_model(job, directory / job, server.address, 3, steps)
    train_model(job, directory / f"whole {job}", server.address, 1, steps)
    resumed, uninterrupted = (json.loads((directory / name).read_text()) for name in (job, f"whole {job}"))
    assert resumed["weights"] == uninterrupted["weights"]
    assert float(capsys.readouterr().out.split()[-1]) < MAX_LOSSES[job]
