"""feedline ls, describe, create, rm and head, and what all commands have in common."""

import importlib.metadata
import json

import numpy as np
import yaml

import feedline as fl
from support.values import get_column

SPEC = "nodes:\n- range: {stop: 100}\n- shuffle:\n- batch: {size: 4}\n"
DATASET = fl.range(100).shuffle().batch(4)


def test_dataset_is_created_listed_described_shown_and_deleted(get_output, client, tmp_path):
    (tmp_path / "numbers.yaml").write_text(SPEC)
    assert get_output("create", tmp_path / "numbers.yaml") == "numbers, version 1: 25 elements\n"
    assert get_output("ls").split() == ["NAME", "VERSION", "ELEMENTS", "COLUMNS", "numbers", "1", "25", "value"]
    assert "value   int64[?]" in get_output("describe", "numbers")
    assert get_output("describe", "numbers", "--json")["columns"]["value"]["shape"] == [None]
    batches = get_column(client.stream("numbers", epoch=2))
    assert get_output("head", "numbers", "--at", 7, "-n", 1, "--epoch", 2) == f'7: {{"value": {batches[7]}}}\n'
    assert get_output("head", "numbers", "--node", 0, "-n", 2, "--json") == [{"value": 0}, {"value": 1}]
    get_output("rm", "numbers")
    assert get_output("ls", "--json") == []


def test_pinned_spec_recreates_same_dataset(get_output, server, client, tmp_path):
    (directory := server.directory / "growing").mkdir()
    np.save(directory / "a.npy", [1])
    original = client.create("ds", fl.read_npy("growing"))
    np.save(directory / "b.npy", [2])
    (tmp_path / "pinned.yaml").write_text(text := get_output("describe", "ds", "--pinned"))
    assert yaml.safe_load(text) == {"nodes": [{"read_npy": {"paths": [str(directory / "a.npy")]}}]}
    get_output("create", "frozen", tmp_path / "pinned.yaml")
    assert client.describe("frozen").fingerprint == original.fingerprint


def test_create_rejects_extra_arguments(run_command):
    result = run_command("create", "ds", "a.yaml", "b.yaml")
    assert (result.exit_code, "got 3 arguments" in result.stderr) == (2, True)


def test_describe_plan_prints_optimized_plan(get_output, client):
    client.create("ds", fl.range(100).filter("value > 3").batch(4))
    plan = client.describe("ds", plan=True).plan
    assert all(kind in plan for kind in ("range", "filter", "batch"))
    assert get_output("describe", "ds", "--plan").splitlines() == plan.splitlines()
    assert get_output("describe", "ds", "--plan", "--json") == {"name": "ds", "version": 1, "plan": plan}
    assert client.describe("ds").plan is None


def test_head_summarizes_large_tensor_unless_full_or_json(get_output, client):
    images = (np.arange(2 * 16 * 16 * 3) % 250 + 1).astype(np.uint8).reshape(2, 16, 16, 3)
    client.create("ds", fl.from_arrays({"image": images, "label": [7, 8], "text": ["x" * 300, "y"]}).batch(2))
    summary = json.loads(get_output("head", "ds").removeprefix("0: "))
    assert (summary["image"], summary["label"]) == ("uint8[2,16,16,3] min 1, max 250", [7, 8])
    (truncated,) = get_output("head", "ds", "--json")
    assert truncated["image"][0][0][0] == [1, 2, 3]
    assert truncated["text"][0].endswith("... (44 more)")
    expected = {"image": images.tolist(), "label": [7, 8], "text": ["x" * 300, "y"]}
    assert get_output("head", "ds", "--full") == f"0: {json.dumps(expected)}\n"
    assert get_output("head", "ds", "--full", "--json") == [expected]


def test_head_summary_counts_nan_and_shows_ragged_shape(get_output, client):
    client.create("ds", fl.from_arrays({"x": np.array([0.5, np.nan, -2] * 100, np.float32)}).batch(160).batch(2))
    assert get_output("head", "ds") == '0: {"x": "ragged float32[2,?] min -2.0, max 0.5, 100 NaN"}\n'


def test_describe_rejects_plan_with_pinned(run_command):
    result = run_command("describe", "ds", "--plan", "--pinned")
    assert (result.exit_code, "--pinned and --plan" in result.stderr) == (2, True)


def test_head_past_end_reports_missing_element(run_command, client):
    client.create("ds", DATASET)
    assert run_command("head", "ds", "--at", 25) == (0, "", "There is no element 25: the dataset ends before it.\n")


def test_head_shows_replay_progress_on_terminal(start_on_terminal, client):
    client.create("ds", fl.range(2**60).filter("value % 2 == 0"))
    with start_on_terminal("head", "ds", "--at", 2**50) as (_, read_until):
        assert "replaying node 1 (filter)" in read_until(f"of {2**50:,} rows")


def test_markup_and_escape_codes_in_data_are_printed_as_text(get_output, client):
    client.create("[bold]ds", fl.from_arrays({"\x1b[2J": ["\x1b]0;title\a\x9b"]}))
    output = get_output("ls") + get_output("describe", "[bold]ds") + get_output("head", "[bold]ds")
    assert "[bold]ds" in output
    assert output.replace("\n", "").isprintable()


def test_error_is_one_line_with_exit_code_1(server, client):
    client.create("numbers", DATASET)
    result = server.run_cli("head", "number")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("feedline: NOT_FOUND: ")
    assert "['numbers']" in line


def test_unreachable_server_error_suggests_serve(run_command, server):
    assert "is `feedline serve` running" in run_command("ls", "--server", f"unix:{server.directory}/none").stderr


def test_version_flag_prints_package_version(get_output):
    assert get_output("--version") == f"feedline {importlib.metadata.version('feedline')}\n"
