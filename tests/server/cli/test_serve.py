"""The flags and the log of `feedline serve`."""

import dataclasses
import json

import numpy as np
import pytest
import typer

import feedline as fl
from feedline_server.cli.app import app
from feedline_server.cli.embedded import _build_flags
from feedline_server.common.settings import Settings
from support.servers import ROOT


def test_flags_are_read_from_environment_variables(start_server):
    with start_server(env={"FEEDLINE_MAX_NODES": "2", "FEEDLINE_MAX_SPEC_BYTES": "1 KiB"}).client() as client:
        with pytest.raises(fl.ResourceExhaustedError, match="limit of 2;"):
            client.create("ds", fl.range(100).shuffle().batch(4))
        with pytest.raises(fl.ResourceExhaustedError, match="limit of 1 KiB"):
            client.create("ds", fl.from_arrays({"x": np.zeros(999)}))


@pytest.mark.parametrize("value", [False, True])
def test_bool_settings_of_embedded_server_reach_serve_command(value):
    settings = {field.name: value for field in dataclasses.fields(Settings) if field.type is bool}
    command = typer.main.get_command(app).commands["serve"]
    assert command.make_context("serve", [*_build_flags(settings)]).params.items() >= settings.items()


def test_size_with_decimal_comma_is_rejected(server, run_command):
    result = run_command("serve", "--max-memory=1,5GB", f"--listen={server.address}")
    assert (result.exit_code, "'1,5GB'" in result.stderr) == (2, True)


def test_json_log_has_events_but_no_tokens_or_data(start_server, tmp_path):
    (tmp_path / "admin").write_text(token := "secret-token-of-some-length")
    plugin = f"--plugin={ROOT / 'tests'}/support/functions.py"
    server = start_server("--log-format=json", f"--admin-token-file={tmp_path}/admin", plugin)
    with server.client(token=token) as client:
        for _ in range(2):
            client.create("ds", fl.from_arrays({"x": np.array(["private"], object)}).map({"y": "x"}))
        stream = client.stream("ds", consumer="job")
        assert len([*stream]) == 1
        stream.commit()
        client.create("bad", fl.from_arrays({"x": ["private"]}).map({"y": "int64(x)"}))
        with pytest.raises(fl.InvalidArgumentError, match="private"):
            [*client.stream("bad")]
        client.create("worker", fl.range(1).apply("fail_in_process", {"at": 0}))
        with pytest.raises(fl.InvalidArgumentError):
            [*client.stream("worker")]
        client.delete("ds", force=True)
    lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    dataset_lines = [line for line in lines if line.get("dataset") == "ds"]
    events = ["dataset_created", "stream_opened", "stream_ended", "committed", "dataset_deleted"]
    assert sorted(line["event"] for line in dataset_lines) == sorted(events)
    ended = next(line for line in dataset_lines if line["event"] == "stream_ended")
    assert ended.items() >= {"level": "info", "consumer": "job", "code": "OK", "elements": 1, "row": 1}.items()
    failed = {"event": "call_failed", "dataset": "bad", "code": "INVALID_ARGUMENT", "node": "node 1 (map)"}
    assert any(line.items() >= failed.items() for line in lines)
    assert any("in _fail" in line.get("traceback", "") for line in lines)
    assert not any(word in server.log.read_text() for word in (token, "private"))


def test_text_log_escapes_control_characters_in_names(start_server):
    server = start_server("--log-level=info")
    with server.client() as client, pytest.raises(fl.FeedlineError):
        client.describe("a\nERROR \x1b[2J")
    (line,) = server.log.read_text().splitlines()
    assert line.isprintable()
    assert "call failed dataset='a" in line


def test_unknown_log_format_is_rejected(server):
    assert "--log-format is 'xml'; it must be one of text, json" in server.run_cli("serve", "--log-format=xml").stderr
