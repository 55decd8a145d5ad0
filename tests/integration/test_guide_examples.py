"""The examples of docs/guides have the same final weights after a resume on another world size and server."""

import json
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

import feedline as fl
from support.servers import ROOT

EXAMPLES = ROOT / "examples"
#: Runs a script so that it cannot import the server's libraries.
RUN_WITHOUT_SERVER_LIBRARIES = """
import runpy, sys
sys.modules.update(dict.fromkeys(["PIL", "cv2", "feedline_server", "numba", "pyarrow", "tokenizers"]))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def write_example_data(example, directory):
    script = EXAMPLES / example / "make_data.py"
    if example == "recommender":  # With 6,000 events, the test resumes in the second pass over the data.
        runpy.run_path(script)["make_data"](directory, event_count=6000)
    else:
        subprocess.run([sys.executable, script, directory], check=True)


def read_checkpoint(example, path):
    """Returns the weights and the row of the saved state."""
    if example == "language":
        with np.load(path) as checkpoint:
            return checkpoint["logits"].tolist(), json.loads(checkpoint["data"].item())["row"]
    checkpoint = json.loads(path.read_text())
    return checkpoint["weights"], checkpoint["data"]["row"]


@pytest.mark.parametrize(
    ("example", "global_batch_size", "is_trained"),
    [
        ("language", 24, lambda loss: loss < 3),
        ("vision", 48, lambda accuracy: accuracy > 0.75),
        ("recommender", 240, lambda loss: loss < 0.62),  # The untrained loss is log(2) = 0.69.
    ],
    ids=["language", "vision", "recommender"],
)
def test_four_ranks_resumed_on_three_match_one_rank(start_server, tmp_path, example, global_batch_size, is_trained):
    def run_training(server, checkpoint_name, world_size, last_step):
        """Returns the last printed metric, the weights and the row."""
        path = tmp_path / checkpoint_name
        command = [sys.executable, "-c", RUN_WITHOUT_SERVER_LIBRARIES, EXAMPLES / example / "train.py"]
        command += [f"--checkpoint={path}" if example == "recommender" else path, f"--server={server.address}"]
        output = subprocess.check_output([*command, f"--ranks={world_size}", f"--steps={last_step}"], timeout=200)
        return float(output.split()[-1]), *read_checkpoint(example, path)

    write_example_data(example, tmp_path / "original")
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    first_server = start_server("--threads=1", directory=tmp_path / "original")
    expected = metric, weights, row = run_training(first_server, "uninterrupted", world_size=1, last_step=60)
    assert is_trained(metric)
    assert row == 60 * global_batch_size

    _, intermediate_weights, _ = run_training(first_server, "resumed", world_size=4, last_step=31)
    assert intermediate_weights != weights
    first_server.stop()
    second_server = start_server("--threads=4", directory=tmp_path / "copy")
    assert run_training(second_server, "resumed", world_size=3, last_step=60) == expected


def test_recommender_pass_has_each_non_bot_event_once_with_its_features(local, tmp_path):
    write_example_data("recommender", tmp_path)
    events = {row["event_id"]: row for row in pq.read_table(tmp_path / "clicks").to_pylist() if not row["is_bot"]}
    ds = runpy.run_path(EXAMPLES / "recommender/train.py")["build_pipeline"](len(events))
    batch = next(local.stream(local.describe(ds).name))
    assert sorted(batch["event_id"]) == sorted(events)
    rows = [events[event_id] for event_id in batch["event_id"]]
    assert (batch["dense"].dtype, batch["dense"].shape) == (np.float32, (len(rows), 2))
    assert np.isfinite(batch["dense"]).all()
    assert isinstance(batch["history"], fl.Ragged)
    assert np.diff(batch["history"].offsets).tolist() == [min(len(row["history"]), 20) for row in rows]
    assert batch["crosses"].dense_shape == (len(rows), 10**9)
    assert batch["crosses"].indices[:, 0].tolist() == [index for index, row in enumerate(rows) for _ in row["tags"]]
    assert (batch["country"] == 6).tolist() == [row["country"] in ("aq", None) for row in rows]
