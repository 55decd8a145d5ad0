"""WebDataset tar files."""

import io
import tarfile

import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.servers import require_shared_path
from support.values import get_column
from support.writers import encode_tar


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, data):
        (tmp_path / name).write_bytes(data)
        return name

    return write_file


@pytest.mark.parametrize("index", [None, False])
@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_members_are_grouped_as_webdataset_does(local, write_file, format, index):
    long_key = "é" * 40 + "/" + "b" * 80
    names = ["v1.0/a.jpg", "v1.0/._a.seg.png", "v1.0/a.seg.PNG", "README", f"{long_key}.jpg", f"{long_key}.seg.png"]
    write_file(
        "0.tar", encode_tar([(name, b"%d" % n) for n, name in enumerate([*names, "0.jpg", "0.seg.png"])], format)
    )
    write_file("1.tar", encode_tar([("0.seg.png", b""), ("__meta__/x.json", b""), ("0.jpg", b"9")], format))
    write_file("2.tar", encode_tar([]))
    assert local.read(fl.read_webdataset("*.tar", schema={"jpg": int}, index=index)) == [
        {"__key__": "v1.0/a", "jpg": 0, "seg.png": b"2"},
        {"__key__": long_key, "jpg": 4, "seg.png": b"5"},
        {"__key__": "0", "jpg": 6, "seg.png": b"7"},
        {"__key__": "0", "jpg": 9, "seg.png": b""},
    ]


def test_sample_with_a_missing_field_is_an_error(local, write_file):
    write_file("a.tar", encode_tar([("a.x", b"1"), ("a.y", b"2"), ("b.x", b"3")]))
    for options in ({}, {"on_error": "skip"}):
        with pytest.raises(fl.InvalidArgumentError, match=r"a\.tar, offset 2,048: sample 'b' lacks the field 'y'"):
            local.read(fl.read_webdataset("a.tar", **options))
    assert get_column(local.read(fl.read_webdataset("a.tar", allow_missing=True)), "y") == [b"2", None]
    assert local.read(fl.read_webdataset("a.tar", ["x"])) == [{"x": b"1"}, {"x": b"3"}]


def test_link_is_not_read_as_an_empty_file(local, write_file):
    out, link = io.BytesIO(), tarfile.TarInfo("a.jpg")
    link.type, link.linkname = tarfile.LNKTYPE, "b.jpg"
    with tarfile.open(fileobj=out, mode="w") as archive:
        archive.addfile(link)
    with pytest.raises(fl.InvalidArgumentError, match="is a link"):
        local.read(fl.read_webdataset(write_file("a.tar", out.getvalue())))


@pytest.mark.parametrize(
    ("corrupt", "offset", "kept"),
    [
        (lambda data: data[:2048] + b"?" + data[2049:], "2,048", ["0"]),
        (lambda data: data[:2600], "2,048", ["0", "1"]),
        (lambda data: data[:3072], "3,072", ["0", "1"]),
        (lambda data: data[:2048] + bytes(1024) + data[3072:], "3,072", ["0", "1"]),
    ],
)
def test_corrupt_tar_is_reported_or_skipped(tmp_path, write_file, corrupt, offset, kept):
    write_file("a.tar", corrupt(encode_tar([(f"{n}.x", b"1") for n in range(4)])))
    for local in (InProcessServer(tmp_path), InProcessServer(tmp_path, block_bytes=100)):
        with pytest.raises(fl.DataLossError, match=rf"a\.tar, offset {offset}: "):
            local.read(fl.read_webdataset("a.tar"))
        assert get_column(local.read(fl.read_webdataset("a.tar", on_error="skip", max_error_rate=1)), "__key__") == kept


@pytest.mark.parametrize("name", ["compressed.tar", "sample.tgz"])
def test_public_tar_files(local, write_file, name):
    path = require_shared_path(f"formats/webdataset/{name}")
    webdataset = pytest.importorskip("webdataset")
    with path.open("rb") as stream:
        members = webdataset.tariterators.tar_file_expander([{"url": name, "stream": stream}])
        expected = [*webdataset.tariterators.group_by_keys(members)]
    for sample in expected:
        del sample["__url__"]
    assert local.read(fl.read_webdataset(write_file(name, path.read_bytes()))) == expected
