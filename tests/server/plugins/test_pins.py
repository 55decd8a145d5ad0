"""A dataset pins the source code of its plugin functions, and the files that they declare."""

import itertools
import os
import sys
import textwrap

import pytest

import feedline as fl
from feedline_server.fs.data_roots import DataRoots
from feedline_server.planner.builder import Plan
from feedline_server.plugins.loading import load_functions, load_plugins
from support.in_process import InProcessServer
from support.values import get_column

PLUGIN = '''
"""A plugin."""
import functools
from math import ceil, floor
from pathlib import Path

import feedline as fl
import pinned_helpers
from pinned_package import shift

SCALE = 2
UNUSED = floor(5.5)
TABLE = {"a": 1}
TABLE["b"] = 2
TABLE.update(c=3)
OPERATIONS = []


def register(operation):
    OPERATIONS.append(operation)
    return operation


@register
def negate(value):
    return -value


def configure():
    global OFFSET
    OFFSET = 10


configure()


class Rounder:
    def round(self, value):
        return ceil(value + 0.25)


@functools.cache
def helper(value, factor=3):
    """Scales."""
    return Rounder().round(value * SCALE * factor) + OFFSET


def result():
    return "unrelated"


@fl.function(version=1)
def transform(row):
    from pinned_lazy import identity

    result = helper(int(row["value"])) + sum(TABLE.values())
    return {"value": identity(pinned_helpers.double(OPERATIONS[0](shift(result))))}


@fl.function(version=1)
def other(row):
    return {"value": UNUSED}


if __name__ == "__main__":
    TABLE.update(debug=1)
'''
MODULES = {
    "plugin.py": PLUGIN,
    "pinned_helpers.py": "def double(value):\n    return value * 2\n\ndef triple(value):\n    return value * 3\n",
    "pinned_lazy.py": "def identity(value):\n    return +value\n",
    "pinned_package/__init__.py": "from .shifting import *\n",
    "pinned_package/shifting.py": "STEP = 7\nSPARE = 8\n\ndef shift(value):\n    return value + STEP\n",
}
READER = """
import feedline as fl
from pathlib import Path

PATH = Path(__file__).parent / "offset.txt"

@fl.function(version=1, files=[PATH], processes={processes})
def transform(row, *, overwrite_at=None):
    if row["value"] == overwrite_at:
        PATH.write_text("7")
    return {{"value": row["value"] + int(PATH.read_text()[-1])}}
"""
DATASET = fl.range(4).apply("transform")


def unload_plugins():
    load_functions.cache_clear()
    for name in [name for name in sys.modules if name.startswith("pinned_")]:
        del sys.modules[name]


@pytest.fixture
def write_modules(tmp_path, monkeypatch):
    """Writes modules into a new directory, and returns the path of its plugin.py."""
    numbers, search_path = itertools.count(), sys.path

    def write_modules(modules):
        unload_plugins()
        monkeypatch.setattr(sys, "path", list(search_path))
        directory = tmp_path / f"code{next(numbers)}"
        for name, text in modules.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(textwrap.dedent(text))
        return directory / "plugin.py"

    yield write_modules
    unload_plugins()


@pytest.fixture
def start_engine(tmp_path):
    """Each engine loads its plugin again and shares the first one's store, as a restarted server does."""
    engines = []

    def start_engine(plugin):
        unload_plugins()
        engines.append(engine := InProcessServer(tmp_path, plugin=[str(plugin)]))
        engine.dataset_manager.catalog = engines[0].dataset_manager.catalog
        return engine

    yield start_engine
    for engine in engines:
        engine.dataset_manager.environment.close()


def edit_modules(old, new):
    assert sum(text.count(old) for text in MODULES.values()) == 1
    return {name: text.replace(old, new) for name, text in MODULES.items()}


def get_digest(path):
    return load_plugins([str(path)])["transform"].source_digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ sum(", "- sum("),
        ("SCALE = 2", "SCALE = 2.0"),
        ("factor=3", "factor=4"),
        ("0.25", "0.75"),
        ("import ceil,", "import trunc as ceil,"),
        ('TABLE["b"] = 2', 'TABLE["b"] = 0'),
        ("c=3", "c=4"),
        ('TABLE = {"a": 1}\nTABLE["b"] = 2\nTABLE.update(c=3)', 'TABLE = {"a": 1}\nTABLE.update(c=3)\nTABLE["b"] = 2'),
        ("return -value", "return ~value"),
        ("OFFSET = 10", "OFFSET = 11"),
        ("value * 2", "value * 4"),
        ("return +value", "return -value"),
        ("STEP = 7", "STEP = 6"),
        ("version=1)\ndef transform", "version=1, per='block')\ndef transform"),
        ("version=1)\ndef transform", "version=1, files=[__file__])\ndef transform"),
    ],
)
def test_digest_covers_code_that_function_uses(write_modules, old, new):
    assert get_digest(write_modules(MODULES)) != get_digest(write_modules(edit_modules(old, new)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2", "\n\n# The scale.\nSCALE = (\n    0x2\n)"),
        ('"""Scales."""', '"""Multiplies."""'),
        ('"unrelated"', '"changed"'),
        ("5.5", "6.5"),
        ('{"value": UNUSED}', '{"value": SCALE}'),
        ("ceil, floor", "floor, sqrt, ceil"),
        ("import functools\n", "import functools\nimport os\nprint(os.getpid())\n"),
        ("debug=1", "debug=2"),
        ("import functools\nfrom math import ceil, floor", "from math import ceil, floor\nimport functools"),
        ("value * 3\n", "value * 5\n"),
        ("SPARE = 8", "SPARE = 9"),
        ("version=1)\ndef transform", "version=1, processes=True)\ndef transform"),
    ],
)
def test_digest_ignores_formatting_location_and_unrelated_code(write_modules, old, new):
    assert get_digest(write_modules(MODULES)) == get_digest(write_modules(edit_modules(old, new)))


def test_digest_is_same_on_every_machine_and_python_version(write_modules):
    assert get_digest(write_modules(MODULES)).hex() == "274aa7983fe883e04f26a090b534b07c"


def test_digest_is_same_for_each_way_of_loading(write_modules, monkeypatch):
    path = write_modules(MODULES | {"pinned_main.py": PLUGIN, "exporter.py": "from pinned_main import transform"})
    monkeypatch.chdir(path.parent)
    origins = [path, "pinned_main", "pinned_main:transform", path.with_name("exporter.py")]
    assert len(set(map(get_digest, origins))) == 1


@pytest.mark.parametrize(
    "definition",
    [
        "transform = mark(lambda row: {'value': STEP})",
        "def make(step):\n    return lambda row: {'value': step}\ntransform = mark(make(STEP))",
        "def add(row, step): ...\ntransform = mark(functools.partial(add, step=STEP))",
        "class Adder:\n    def __call__(self, row):\n        return {'value': STEP}\ntransform = mark(Adder())",
        "@functools.singledispatch\ndef get(value): ...\n@get.register\ndef _(value: int):\n    return STEP\n"
        "transform = mark(lambda row: {'value': get(1)})",
        "globals()['transform'] = mark(lambda row: {'value': STEP})",
        "@mark\ndef transform(row):\n    return {'value': globals()['STEP']}",
        "def transform(row):\n    return {'value': STEP}\nmark(transform)",
    ],
)
def test_digest_covers_functions_that_are_built_dynamically(write_modules, definition):
    header = "import functools\nimport feedline as fl\nmark = fl.function(version=1, name='transform')\n"
    first, second = (
        get_digest(write_modules({"plugin.py": f"{header}STEP = {step}\n{definition}"})) for step in (1, 2)
    )
    assert first != second


def test_resume_after_edit_is_refused(write_modules, start_engine):
    engine = start_engine(write_modules(MODULES))
    fingerprint = engine.create("ds", DATASET).fingerprint
    assert get_column(engine.stream("ds")) == [-48, -60, -72, -84]
    state = engine.stream("ds", start=1).state_dict()

    engine = start_engine(write_modules(edit_modules("5.5", "6.5")))
    assert get_column(engine.stream("ds", state=state)) == [-60, -72, -84]

    engine = start_engine(write_modules(edit_modules("STEP = 7", "STEP = 6")))
    with pytest.raises(fl.FailedPreconditionError, match="the source code of function 'transform' has changed"):
        engine.stream("ds", state=state)
    with pytest.raises(fl.AlreadyExistsError, match="function 'transform' differs"):
        engine.create("ds", DATASET)
    assert engine.create("ds", DATASET, replace=True).fingerprint != fingerprint
    with pytest.raises(fl.FailedPreconditionError, match="does not fit"):
        engine.stream("ds", state=state)
    assert get_column(engine.stream("ds")) == [-46, -58, -70, -82]


def test_edit_changes_cache_key_of_unique(write_modules, start_engine):
    cache_keys = set()
    for modules in (MODULES, edit_modules("STEP = 7", "STEP = 6")):
        engine = start_engine(write_modules(modules))
        plan = Plan(DATASET.unique().to_proto(), engine.dataset_manager.environment, DataRoots([], engine.settings))
        cache_keys.add(plan.output.cache_key)
    assert len(cache_keys) == 2


def test_worker_with_other_source_code_runs_that_of_server(write_modules, start_engine):
    path = write_modules(edit_modules("version=1)\ndef transform", "version=1, processes=True)\ndef transform"))
    engine = start_engine(path)
    path.write_text(path.read_text().replace("SCALE = 2", "SCALE = 3"))
    assert engine.read(DATASET) == start_engine(write_modules(MODULES)).read(DATASET)


def write_reader(write_modules, content="1", processes=False):
    return write_modules({"plugin.py": READER.format(processes=processes), "offset.txt": content})


def test_declared_file_is_pinned_by_its_full_content(write_modules, start_engine):
    content = "0" * 3_000_000 + "1"
    start_engine(write_reader(write_modules, content)).create("ds", DATASET)
    assert get_column(start_engine(write_reader(write_modules, content)).stream("ds")) == [1, 2, 3, 4]
    engine = start_engine(write_reader(write_modules, content[:1_234_567] + "9" + content[1_234_568:]))
    with pytest.raises(
        fl.FailedPreconditionError, match=r"offset\.txt, which function 'transform' declares, has changed"
    ):
        engine.stream("ds")


@pytest.mark.parametrize("processes", [False, True])
def test_declared_file_changed_after_server_start_is_refused(write_modules, start_engine, processes):
    path = write_reader(write_modules, processes=processes)
    engine, declared_path = start_engine(path), path.with_name("offset.txt")
    engine.create("ds", DATASET)
    os.utime(declared_path, (0, 0))
    assert get_column(engine.stream("ds")) == [1, 2, 3, 4]
    declared_path.write_text("2")
    os.utime(declared_path, (0, 0))
    with pytest.raises(fl.FailedPreconditionError, match=r"offset\.txt"):
        list(engine.stream("ds"))
    with pytest.raises(fl.FailedPreconditionError, match="has changed since the plugin was loaded; restart"):
        engine.create("new", DATASET)


def test_worker_with_another_declared_file_is_refused(write_modules, start_engine):
    path = write_reader(write_modules, processes=True)
    engine = start_engine(path)
    engine.create("ds", DATASET)
    path.with_name("offset.txt").write_text("2")
    with pytest.raises(fl.FailedPreconditionError, match=r"a worker found other content in .*offset\.txt"):
        list(engine.stream("ds"))


def test_rows_are_discarded_if_declared_file_changes_during_their_block(write_modules, start_engine):
    path = write_reader(write_modules)
    engine = start_engine(path)
    engine.create("ds", fl.range(4).apply("transform", {"overwrite_at": 2}).batch(4))
    with pytest.raises(fl.FailedPreconditionError, match="has changed since the plugin was loaded"):
        next(engine.stream("ds"))
    path.with_name("offset.txt").write_text("1")  # The function may have kept the other content in memory.
    with pytest.raises(fl.FailedPreconditionError, match="has changed since the plugin was loaded"):
        engine.read(DATASET)


def write_declaring_plugin(write_modules, files, contents):
    source = f"import feedline as fl\n@fl.function(version=1, files={files!r})\ndef transform(row):\n    return row\n"
    return write_modules({"plugin.py": source} | contents)


@pytest.mark.parametrize(
    ("files", "changes", "is_same"),
    [
        ("tables", {"tables/b/ids.txt": "3"}, False),
        ("tables", {"tables/c.txt": ""}, False),
        ("tables", {"tables/.lock": ""}, True),
        (["tables/a/ids.txt", "tables/b/ids.txt"], {"tables/a/ids.txt": "3"}, False),
        (["tables/a/ids.txt", "tables/b/ids.txt"], {"tables/b/ids.txt": "3"}, False),
    ],
)
def test_directories_and_files_of_one_name_are_pinned(write_modules, start_engine, files, changes, is_same):
    contents = {"tables/a/ids.txt": "1", "tables/b/ids.txt": "2"}
    first, second = (
        start_engine(write_declaring_plugin(write_modules, files, variant)).describe(DATASET).fingerprint
        for variant in (contents, contents | changes)
    )
    assert (first == second) == is_same


def test_missing_or_ambiguous_declared_file_is_refused(write_modules, start_engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine = start_engine(write_declaring_plugin(write_modules, ["ids.txt"], {}))
    with pytest.raises(fl.FailedPreconditionError, match=r"cannot read .*ids\.txt"):
        engine.describe(DATASET)
    (tmp_path / "ids.txt").write_text("1")
    assert get_column(engine.read(DATASET)) == [0, 1, 2, 3]
    with pytest.raises(fl.FailedPreconditionError, match="give an absolute path"):
        start_engine(write_declaring_plugin(write_modules, ["ids.txt"], {"ids.txt": "2"}))
