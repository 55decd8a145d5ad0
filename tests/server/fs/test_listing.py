"""Path matching, locally and in a bucket, and the confinement of a spec to the data roots."""

import glob
import os
import random

import numpy as np
import pytest

import feedline as fl
from feedline._spec.files import to_pipeline
from feedline.v1.store_pb2 import Pins
from feedline_server.common.settings import Settings
from feedline_server.fs.data_roots import DataRoots
from feedline_server.fs.file_selection import FileSelection
from feedline_server.fs.listing import find_files
from feedline_server.fs.pinning import pin_files
from support.in_process import InProcessServer

TREE = ["a.npy", "b.txt", "_SUCCESS", ".hidden", "d/1.npy", "d/2.NPY", "d/e/3.npy", "d/.h/4.npy", "d2/5.bin"]
TREE += ["_k=v/6.npy", "odd [1]/a b%20+#?é.npy", "d2/empty"]


def write_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(b"" if name.endswith("empty") else os.fsencode(name))


def list_paths(root, *patterns, suffixes=(), **settings):
    sizes = find_files(DataRoots([str(root)], Settings(**settings)), patterns, FileSelection(tuple(suffixes))).sizes
    return sorted(path.removeprefix(f"{root}/") for path in sizes)


@pytest.fixture(params=["local", "bucket"])
def root(request, tmp_path):
    write_files(tmp_path, TREE)
    if request.param == "local":
        return str(tmp_path)
    server, root = request.getfixturevalue("s3"), request.getfixturevalue("bucket") + "/root"
    for name in TREE:
        server.put(f"{root}/{name}", (tmp_path / name).read_bytes())
    for marker in ["", "d/", "d", "d2/nothing/"]:
        server.put(f"{root}/{marker}", b"")
    return root


@pytest.mark.parametrize(
    ("pattern", "suffixes", "expected"),
    [
        ("a.npy", (), ["a.npy"]),
        ("./d/../a.npy", (), ["a.npy"]),
        ("_SUCCESS", (), ["_SUCCESS"]),
        ("d", (), ["d/1.npy", "d/2.NPY", "d/e/3.npy"]),
        ("d2/", [".npy"], ["d2/5.bin", "d2/empty"]),
        ("d2/empty", (), ["d2/empty"]),
        (".", [".txt", ".bin"], ["b.txt", "d2/5.bin"]),
        ("*.*", (), ["a.npy", "b.txt"]),
        ("_S*", (), ["_SUCCESS"]),
        ("d*/[15].???", (), ["d/1.npy", "d2/5.bin"]),
        ("d/**/*.npy", (), ["d/1.npy", "d/e/3.npy"]),
        ("d/**", (), ["d/1.npy", "d/2.NPY", "d/e/3.npy"]),
        ("*/e", (), ["d/e/3.npy"]),
        ("*=v", (), ["_k=v/6.npy"]),
        ("odd [1]", (), [TREE[-2]]),
        (TREE[-2], (), [TREE[-2]]),
    ],
)
def test_pattern_matches_the_expected_files(root, pattern, suffixes, expected):
    assert list_paths(root, pattern, suffixes=suffixes) == expected
    assert list_paths(root, f"{root}/{pattern}", pattern, suffixes=suffixes) == expected


def test_unmatched_pattern_and_too_many_files_are_errors(root):
    for pattern in ["absent", "*.absent", "a.npy/x", "d2/nothing"]:
        with pytest.raises(fl.NotFoundError, match="no file matches"):
            list_paths(root, "a.npy", pattern)
    with pytest.raises(fl.ResourceExhaustedError, match="--max-files"):
        list_paths(root, "d", max_files=2)


def test_pins_do_not_depend_on_the_storage_location(root, tmp_path):
    def get_pinned_fields(root):
        roots, pins = DataRoots([root], Settings()), Pins()
        pin_files(pins, roots, find_files(roots, ["."], FileSelection()))
        assert pins.base == root
        return pins.names, pins.sizes, dict(pins.digests), pins.versions.checksums

    assert get_pinned_fields(root) == get_pinned_fields(str(tmp_path))


def test_globs_agree_with_the_standard_library(tmp_path):
    rng = random.Random(0)
    names = {"/".join([*rng.choices(["a", "b", "ab", ".a"], k=rng.randrange(4)), "a.x"]) for _ in range(40)}
    write_files(tmp_path, names)
    for _ in range(200):
        parts = rng.choices(["a", "*", "**", "?", "[ab]*", ".*", "[!a]"], k=rng.randrange(4))
        pattern = "/".join([*parts, "*.x"])
        if expected := sorted(set(glob.glob(pattern, root_dir=tmp_path, recursive=True))):
            assert list_paths(tmp_path, pattern) == expected, pattern
        else:
            with pytest.raises(fl.NotFoundError):
                list_paths(tmp_path, pattern)


def test_symlinks_within_the_roots_are_followed_without_cycles(tmp_path):
    write_files(tmp_path, ["data/a", "other/b"])
    for name, target in {"up": "..", "here": ".", "again": ".", "c": "../other/b"}.items():
        (tmp_path / "data" / name).symlink_to(target)
    for pattern in ["data", "data/**", "data/**/*"]:
        assert list_paths(tmp_path, pattern) == ["data/a", "data/c", "data/up/other/b"]


def test_wildcards_in_the_name_of_a_root_are_literal(tmp_path):
    write_files(tmp_path, ["run[1]/a.x", "run1/b.x"])
    assert list_paths(tmp_path / "run[1]", "*.x", f"{tmp_path}/run[1]/*.x") == ["a.x"]


ESCAPING_PATTERNS = [
    "../root2/secret.npy",
    "{top}/root2",
    "../*/*.npy",
    "{top}/r*/*.npy",
    "in/*/../../../root2/*",
    "..",
    "/",
]


@pytest.mark.parametrize(
    "pattern", [*ESCAPING_PATTERNS, "out", "out/*", "out/absent", "*/*.npy", "**/*.npy", ".", "in", "in/*"]
)
def test_symlinks_dots_and_globs_cannot_escape_a_local_root(tmp_path, pattern):
    write_files(tmp_path, ["root/in/a.npy", "root2/secret.npy"])
    (tmp_path / "root/out").symlink_to("../root2")
    (tmp_path / "root/in/link.npy").symlink_to("../../root2/secret.npy")
    with pytest.raises(fl.PermissionDeniedError, match="outside the data roots") as error_info:
        list_paths(tmp_path / "root", pattern.format(top=tmp_path))
    assert "secret" in pattern or "secret" not in str(error_info.value)


@pytest.mark.parametrize(
    "pattern", [*ESCAPING_PATTERNS, "{top}", "{top}/root/../root2", "{top}2/root/a", "{top}//root2"]
)
def test_dots_and_globs_cannot_escape_a_bucket_root(s3, bucket, pattern):
    s3.put(f"{bucket}/root2/secret.npy", b"secret")
    with pytest.raises(fl.PermissionDeniedError, match="outside the data roots"):
        list_paths(f"{bucket}/root", pattern.format(top=bucket))
    assert s3.requests == []


@pytest.mark.parametrize(
    "pattern", ["%2e%2e/root2/secret", "..%2froot2%2fsecret", "..\\root2\\secret", "?prefix=root2"]
)
def test_escape_sequences_in_a_key_are_literal(s3, bucket, pattern):
    s3.put(f"{bucket}/root2/secret", b"secret")
    with pytest.raises(fl.NotFoundError):
        list_paths(f"{bucket}/root", pattern)
    assert s3.requests[0].path == f"/{bucket[5:]}/root/{pattern}"


def test_url_outside_the_roots_is_not_requested(s3, bucket, local):
    with pytest.raises(fl.PermissionDeniedError, match="--data-root"):
        local.describe(fl.read_npy(f"{bucket}/a.npy"))
    for url in [
        f"{s3.endpoint}/a.npy",
        f"file://{local.settings.data_root[0]}/a.npy",
        "s3://",
        "s3://../a",
        "s3://*/a",
    ]:
        with pytest.raises(fl.InvalidArgumentError, match="not a bucket URL"):
            local.describe(fl.read_npy(url))
    assert s3.requests == []


def test_roots_apply_to_stored_datasets(s3, bucket, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    s3.put(f"{bucket}/a.npy", (tmp_path / "a.npy").read_bytes())
    permissive_server, restricted_server = (
        InProcessServer(tmp_path, data_root=[bucket]),
        InProcessServer(tmp_path, data_root=[f"{bucket}/other"]),
    )
    restricted_server.dataset_manager.create(
        "ds", to_pipeline(fl.read_npy("a.npy")), False, DataRoots([bucket], permissive_server.settings)
    )
    restricted_server.dataset_manager = type(restricted_server.dataset_manager)(
        restricted_server.dataset_manager.environment, restricted_server.store
    )
    with pytest.raises(fl.PermissionDeniedError):
        restricted_server.stream("ds")


def test_non_utf8_file_name_is_rejected(tmp_path, local):
    write_files(tmp_path, [os.fsdecode(b"data/\xff.npy")])
    with pytest.raises(fl.InvalidArgumentError, match="not UTF-8"):
        local.describe(fl.read_npy("data"))


@pytest.mark.parametrize("pattern", ["photos", "photos/*"])
def test_whole_files_may_begin_with_an_underscore(local, tmp_path, pattern):
    (tmp_path / "photos/_temporary").mkdir(parents=True)
    for name in ("a.jpg", "_DSC0001.JPG", "_SUCCESS", "_export.json", ".hidden.jpg", "_temporary/b.jpg"):
        (tmp_path / "photos" / name).write_text(name)
    assert [row["path"] for row in local.read(fl.read_files(pattern))] == ["_DSC0001.JPG", "a.jpg"]
    assert local.read(fl.read_text(pattern)) == [{"text": "a.jpg"}]
