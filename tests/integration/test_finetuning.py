"""The fine-tuning examples resume exactly after a kill, on the same and on another number of ranks."""

import json
import shutil
import signal

import pytest

from support.trainers.ranks import FINETUNE_DIRECTORY, SCRIPT_DIRECTORY, require_trainers, run_ranks, write_chat_data

STEP_COUNT, ACCUMULATION_STEPS, CHECKPOINT_STEP = 10, 2, 4
#: In the second micro-batch of the second optimizer step after the checkpoint.
KILL_INDEX = (CHECKPOINT_STEP + 1) * ACCUMULATION_STEPS + 1


@pytest.fixture(scope="module")
def address(server):
    require_trainers()
    write_chat_data(server.directory)
    yield server.address
    with server.client() as client:
        client.delete("sums", force=True)


@pytest.mark.parametrize(
    "framework", ["trainer", *(pytest.param(name, marks=pytest.mark.long) for name in ("accelerate", "lightning"))]
)
def test_example_resumes_after_kill_on_any_world_size(address, tmp_path, framework):
    def run_example(name, world_size, kill_index=-1):
        """Returns the job's result and the tokens of each global batch."""
        (record_directory := tmp_path / f"{name}-batches").mkdir()
        example = [FINETUNE_DIRECTORY / f"with_{framework}.py", tmp_path / name, f"--server={address}"]
        recorder = [SCRIPT_DIRECTORY / "record_example.py", record_directory, kill_index]
        result = run_ranks([*recorder, *example, f"--steps={STEP_COUNT}"], world_size)
        ranks = [map(json.loads, path.read_text().splitlines()) for path in sorted(record_directory.iterdir())]
        return result, [[token for batch in batches for token in batch] for batches in zip(*ranks, strict=False)]

    def read_weights(name):
        return (tmp_path / name / "final" / "model.safetensors").read_bytes()

    result, expected_batches = run_example("uninterrupted", 2)
    result.check_success()
    assert len({tuple(batch) for batch in expected_batches}) == STEP_COUNT * ACCUMULATION_STEPS

    result, batches = run_example("killed", 2, KILL_INDEX)
    assert -signal.SIGKILL in result.exit_codes, result.output
    assert batches == expected_batches[:KILL_INDEX]

    for world_size in (2, 1, 3):
        shutil.copytree(tmp_path / "killed", tmp_path / f"resumed-{world_size}")
        result, batches = run_example(f"resumed-{world_size}", world_size)
        result.check_success()
        assert batches == expected_batches[CHECKPOINT_STEP * ACCUMULATION_STEPS :]
    assert read_weights("resumed-2") == read_weights("uninterrupted")
