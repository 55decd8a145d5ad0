"""Stores, specs and states written by earlier releases open, and resume in the same order."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from google.protobuf import json_format

import feedline as fl
from feedline.v1.store_pb2 import StoredPlan
from feedline_server.store.factory import open_store
from support.servers import FEEDLINE_COMMAND, ROOT
from support.values import compute_elements_digest

FIXTURES = ROOT / "tests/fixtures"
#: The directory in which the fixtures' files were pinned.
PINNED_DIRECTORY = "/tmp/feedline-fixture"
#: The upgrade steps that give a format 1 pipeline's rows and fingerprint again.
EXPLICIT_OPTIONS = {"split": {"by": "position"}, "bucket": {"allowDuplicates": True}}


@pytest.fixture
def open_release(start_server, tmp_path):
    """Starts a server on a fixture's files, and on its store if `with_store`. Returns it with the cases."""

    def open_fixture(release, with_store=True, moves_pins=False):
        shutil.unpack_archive(FIXTURES / release / "files.zip", tmp_path)
        if with_store and release.startswith("format1"):
            (tmp_path / ".store").mkdir()
            shutil.copy(FIXTURES / release / "feedline.db", tmp_path / ".store")
        elif with_store:
            shutil.unpack_archive(FIXTURES / release / "store.zip", tmp_path / ".store")
        if moves_pins:
            (move_sqlite_pins if release.startswith("format1") else move_directory_pins)(tmp_path)
        server = start_server("--plugin=support.functions", env={"PYTHONPATH": ":".join(sys.path)})
        return server, json.loads((FIXTURES / release / "cases.json").read_text())

    return open_fixture


def move_pins(serialized_plan, directory):
    """Returns a plan that refers to the files in `directory`, as if it had been created there."""
    plan = StoredPlan.FromString(serialized_plan)
    for pins in plan.pins.values():
        pins.base, *pins.base_directories[:] = (
            path.replace(PINNED_DIRECTORY, str(directory)) for path in (pins.base, *pins.base_directories)
        )
    return plan.SerializeToString()


def move_directory_pins(directory):
    with closing(open_store(str(directory / ".store"))) as store:
        for key in [key for key in store.list_keys("data/") if "/plans/" in key]:
            value, tag = store.get(key)
            assert store.put(key, move_pins(value, directory), tag)


def move_sqlite_pins(directory):
    with closing(sqlite3.connect(directory / ".store/feedline.db")) as database, database:
        for key, value in database.execute("SELECT key, value FROM entries WHERE key LIKE '%/plans/%'").fetchall():
            database.execute("UPDATE entries SET value = ? WHERE key = ?", (move_pins(value, directory), key))


def parse_spec(case, options=None):
    nodes = [
        {kind: fields | options[kind] if kind in (options or {}) else fields for kind, fields in node.items()}
        for node in case["spec"]["nodes"]
    ]
    return json_format.ParseDict({"nodes": nodes}, fl.Pipeline())


@pytest.mark.parametrize("release", ["format1", "format1-corrected-defaults", "format2"])
def test_everything_stored_by_a_release_resumes(open_release, release):
    server, cases = open_release(release, moves_pins=True)
    with server.client() as client:
        assert {info.name for info in client.list()} == set(cases)
        for name, case in cases.items():
            assert client.export_snapshot(name, "job", "middle") == case["state"]
            assert compute_elements_digest(client.stream(name, consumer="job")) == case["rest"], name
        server.restart()
        for name, case in cases.items():
            assert compute_elements_digest(client.stream(name, state=case["state"])) == case["rest"], name
    assert "Traceback" not in server.log.read_text()


def test_stored_datasets_follow_their_files_when_created_again(open_release):
    server, cases = open_release("format1")
    with server.client() as client:
        for name, case in cases.items():
            stored = client.describe(name)
            created = client.create(name, parse_spec(case, EXPLICIT_OPTIONS))
            assert (created.fingerprint, created.schema) == (stored.fingerprint, stored.schema)
            assert compute_elements_digest(client.stream(name, consumer="job")) == case["rest"], name


def test_unaffected_pipelines_resume_on_an_empty_store(open_release):
    server, cases = open_release("format1", with_store=False)
    with server.client() as client:
        for name, case in cases.items():
            if not any("apply" in node for node in case["spec"]["nodes"]):  # Its fingerprint now covers its source.
                client.create(name, parse_spec(case, EXPLICIT_OPTIONS))
                assert compute_elements_digest(client.stream(name, state=case["state"])) == case["rest"], name


@pytest.mark.parametrize("with_store", [False, True])
def test_state_of_an_affected_pipeline_never_resumes_on_other_rows(open_release, with_store):
    server, cases = open_release("format1-corrected-defaults", with_store, moves_pins=with_store)
    resumed = {}
    with server.client() as client:
        for name, case in cases.items():
            try:
                client.create(name, parse_spec(case), replace=True)
                resumed[name] = compute_elements_digest(client.stream(name, state=case["state"]))
            except fl.InvalidArgumentError, fl.FailedPreconditionError, fl.DataLossError:
                assert (
                    not with_store
                    or compute_elements_digest(client.stream(name, state=case["state"], version=1)) == case["rest"]
                )
    assert all(rest == cases[name]["rest"] for name, rest in resumed.items()), resumed
    assert resumed.keys() <= (
        {"many files", "mostly damaged", "sparse tar member", "zipped shuffles"} if with_store else set()
    )


def test_format_1_dataset_detects_rewrites_once_it_has_been_opened(open_release, tmp_path):
    server, cases = open_release("format1-corrected-defaults", moves_pins=True)
    state = cases["many files"]["state"]
    with server.client() as client:
        client.stream("many files", state=state).close()
        (tmp_path / "many/002").write_bytes(b"x")
        server.restart()
        with pytest.raises(fl.FailedPreconditionError, match="many/002 has changed"):
            client.stream("many files", state=state)


def test_store_of_newer_format_is_not_modified(tmp_path):
    with closing(sqlite3.connect(tmp_path / "feedline.db")) as database:
        database.execute("PRAGMA user_version = 99")
    before = (tmp_path / "feedline.db").read_bytes()
    command = [*FEEDLINE_COMMAND, "serve", "--listen=127.0.0.1:0", f"--store={tmp_path}"]
    assert "format 99" in subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    assert (tmp_path / "feedline.db").read_bytes() == before
