"""The manual's code blocks run, its links resolve, and its flags, nodes and figures are consistent."""

import ast
import dataclasses
import importlib.util
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer
import yaml

import feedline as fl
from feedline._transport.connection import DEFAULT_ADDRESS, Connection
from feedline.v1.pipeline_pb2 import Node
from feedline_server.cli.app import app
from feedline_server.common.settings import Settings, Size, format_size
from support import writers
from support.bigtable import INSTANCE
from support.certificates import CertificateAuthority
from support.manual import PAGES, ExampleRunner, parse_examples
from support.servers import ROOT, require


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def get_runnable_examples(page):
    return [
        example
        for example in parse_examples(page)
        if not example.skip_reason and example.language not in ("proto", "text")
    ]


@pytest.fixture(scope="module")
def runner():
    """An ExampleRunner whose directory has the guides' data and the other files that code blocks read."""
    # The path of tmp_path can exceed the length limit of a unix socket's path.
    with tempfile.TemporaryDirectory() as temporary_directory, pytest.MonkeyPatch.context() as patch:
        runner, data_directory = ExampleRunner(directory := Path(temporary_directory)), directory / "examples/data"
        for script in directory.glob("examples/*/make_data.py"):
            patch.setattr(sys, "argv", [str(script), str(data_directory)])
            runpy.run_path(script, run_name="__main__")
        (data_directory / "clicks/day-0.csv").write_text("user,price\nuser-1,2.5\n")
        np.save(data_directory / "x.npy", np.eye(3))
        np.save(data_directory / "y.npy", np.arange(3))
        (data_directory / "train-0").write_bytes(
            writers.encode_tfrecord([writers.serialize_example({"label": [1], "words": [b"a"]})])
        )
        authority = CertificateAuthority(directory, "ca")
        authority.issue("server")
        shutil.copy(authority.file, directory / "ca.crt")
        for role in ("readers", "admins"):
            (directory / role).write_text(role * 4)
        yield runner
        runner.stop()


def create_buckets(s3, data_directory):
    substitutions = {"s3://jobs": s3.bucket(), "s3://corpus": s3.bucket()}
    s3.put(
        substitutions["s3://corpus"] + "/v2/clicks/day-0.parquet",
        (data_directory / "clicks/day-0.parquet").read_bytes(),
    )
    return substitutions


def create_table(emulator):
    name, keys = emulator.create_table(), [b"eu#1", *(b"user-%d" % index for index in range(100))]
    emulator.write(name, {key: {"f:bio": b"text", "g:visits": bytes(8)} for key in keys})
    documented_instance = "projects/shop/instances/main"
    return {
        f"{documented_instance}/tables/users": name,
        documented_instance: INSTANCE,
        "profile:": "f:",
        "stats:": "g:",
    }


def starts_server(page):
    return bool(re.search("^(feedline|make) serve", page.read_text(), re.MULTILINE))


# The pages that do not start a server come first, so that they share one.
@parametrize_pages(sorted(filter(get_runnable_examples, PAGES), key=starts_server))
def test_code_blocks_run(page, runner, request, monkeypatch):
    code, substitutions = "".join(example.code for example in get_runnable_examples(page)), {}
    assert not re.search(r"\b(gs|az|ray)://", code), "there is no emulator for this URL; mark the block as `not run`"
    if "s3://" in code:
        substitutions |= create_buckets(request.getfixturevalue("s3"), runner.directory / "examples/data")
    if "bigtable" in code:
        substitutions |= create_table(emulator := request.getfixturevalue("emulator"))
        monkeypatch.setenv("BIGTABLE_EMULATOR_HOST", emulator.address)
    if "import torch" in code:
        require("torch", importlib.util.find_spec("torch"))
    if "import orbax" in code:
        require("JAX with Orbax", importlib.util.find_spec("orbax"))

    def open_checked_channel(connection, *arguments, open_channel=Connection.open_channel):
        assert connection.address != DEFAULT_ADDRESS, (
            "give the example an address, so that it reaches the test's server"
        )
        return open_channel(connection, *arguments)

    monkeypatch.setattr(Connection, "open_channel", open_checked_channel)
    monkeypatch.chdir(runner.directory)
    runner.run_examples(get_runnable_examples(page), substitutions)


def collect_flags(command):
    flags = {flag for parameter in command.params for flag in parameter.opts + parameter.secondary_opts}
    return flags.union(["--help"], *map(collect_flags, getattr(command, "commands", {}).values()))


COMMAND = typer.main.get_command(app)
PARSERS = {
    "python": ast.parse,
    "yaml": yaml.safe_load,
    "toml": tomllib.loads,
    "sh": lambda code: subprocess.run(["bash", "-n"], input=code, text=True, check=True),
    **dict.fromkeys(["console", "proto", "text"], lambda code: None),
}


@parametrize_pages(PAGES)
def test_code_blocks_parse_and_use_existing_flags(page):
    assert len(re.findall(r"^ *```|^<!-- set-up|^-->", page.read_text(), re.MULTILINE)) == 2 * len(parse_examples(page))
    for example in parse_examples(page):
        PARSERS[example.language](example.code)
        for words in (shlex.split(command, comments=True) for command in example.commands):
            if words[0] == "feedline":
                assert {word.split("=")[0] for word in words if word[0] == "-"} <= collect_flags(
                    COMMAND.commands[words[1]]
                )


def read_prose(page):
    return re.sub(r"```.*?```|<!--.*?-->", "", page.read_text(), flags=re.DOTALL)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@parametrize_pages([*PAGES, ROOT / "CHANGELOG.md"])
def test_link_targets_exist(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "code", read_prose(page))
    ):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in find_anchors(target), target


def test_readme_lists_every_page_and_index_lists_every_node():
    assert {ROOT / path for path in re.findall(r"\((docs/.*?\.md)\)", PAGES[0].read_text())} == set(PAGES[1:])
    rows = re.findall(r"^\| \[.*?\]\(([\w/-]+\.md)\) \|(.*)", (ROOT / "docs/README.md").read_text(), re.MULTILINE)
    page_by_node = {name: page for page, cells in rows for name in re.findall(r"`(\w+)`", cells)}
    assert set(page_by_node) == {field.name for field in Node.DESCRIPTOR.oneofs_by_name["op"].fields}
    for name, page in page_by_node.items():
        assert hasattr(fl, name) or hasattr(fl.Dataset, name)
        assert name in (ROOT / "docs" / page).read_text()


def test_readme_figures_are_on_benchmark_page():
    section = read_prose(ROOT / "README.md").partition("## Performance")[2].partition("\n## ")[0]
    pattern = re.compile(r"\d[\d.]*(?:x| M| MB| B)\b")
    figures = set(pattern.findall(section))
    assert figures
    assert figures <= set(pattern.findall(read_prose(ROOT / "docs/benchmarks.md")))


def test_documented_flags_and_limits_match_settings():
    pages = [page for page in PAGES if page.name != "benchmarks.md"]
    documented_flags = {flag for page in pages for flag in re.findall(r"(?<=`)--[a-z-]+", read_prose(page))}
    assert documented_flags <= collect_flags(COMMAND)
    reference = read_prose(ROOT / "docs/server.md") + read_prose(ROOT / "docs/security.md")
    for setting in dataclasses.fields(Settings):
        assert (flag := "`--" + setting.name.replace("_", "-")) in reference
        if setting.name.startswith("max_") and setting.name != "max_memory":
            default = format_size(setting.default) if setting.type is Size else f"{setting.default:,}"
            assert f"| {flag}` | {default} |" in reference
