"""Signatures of valid files that record formats cannot read, so that they are not mistaken for corruption or text."""

import re
from typing import NamedTuple

from feedline.errors import InvalidArgumentError


class _FileType(NamedTuple):
    signature: bytes
    name: str
    remedy: str


_RECOMPRESS = "extract it, or compress it with gzip, zstd or xz"
_CONVERT = "export it as Parquet, CSV or JSON Lines"
_READ_FILES = "use read_files"
_ZIP = _FileType(rb"PK\x03\x04", "zip (or xlsx)", f"{_RECOMPRESS}; save a workbook as CSV")
_UTF_16 = _FileType(rb"\xff\xfe|\xfe\xff", "UTF-16", "pass encoding='utf-16'")
_CONTAINERS = [
    _ZIP,
    _FileType(rb"7z\xbc\xaf\x27\x1c", "7z", _RECOMPRESS),
    _FileType(rb"Rar!\x1a\x07", "RAR", _RECOMPRESS),
    _FileType(rb"\x1f\x9d[\x89-\x90]", "Unix compress", _RECOMPRESS),
    _FileType(rb"\xff\x06\0\0sNaPpY", "Snappy", _RECOMPRESS),
    _FileType(rb"\x02\x21\x4c\x18", "legacy LZ4", _RECOMPRESS),
    _FileType(rb"\x5d\0\0..\xff{7}|LZIP\x01|\x89LZO\0", "lzma, lzip or lzop", _RECOMPRESS),
]
_NON_TEXT = [
    *_CONTAINERS,
    _FileType(rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ\0|BZh\d1AY&SY|\x04\x22\x4d\x18", "compressed", "decompress it"),
    _FileType(rb"PAR1\x15|PARE[\0-\x08]", "Parquet", "use read_parquet"),
    _FileType(rb"ARROW1\0\0|\xff{4}..\0\0\x10\0\0\0", "Arrow", "use read_arrow"),
    _FileType(rb"\x93NUMPY", "NumPy", "use read_npy"),
    _FileType(rb".{257}ustar(?:\x0000|  \0)", "tar", "extract it, or use read_webdataset"),
    _FileType(rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Excel (xls)", "save it as CSV"),
    _FileType(rb"SQLite format 3\0", "SQLite", _CONVERT),
    _FileType(rb"\x89HDF\r\n\x1a\n", "HDF5", _CONVERT),
    _FileType(rb"Obj\x01", "Avro", _CONVERT),
    _FileType(rb"ORC.{0,8}[\0-\x08]", "ORC", _CONVERT),
    _FileType(rb"\x80[\x04\x05]\x95", "pickle", _CONVERT),
    _FileType(rb"%PDF-\d", "PDF", _READ_FILES),
    _FileType(rb"\x89PNG\r\n|\xff\xd8\xff[\xc0-\xef]|GIF8[79]a.{0,9}\0|RIFF.{4}(?:WEBP|WAVE)", "media", _READ_FILES),
    _FileType(rb"version https://git-lfs\.github\.com/spec/v1\n", "Git LFS pointer", "run git lfs pull"),
    _FileType(rb"\xff\xfe\0\0|\0\0\xfe\xff", "UTF-32", "pass encoding='utf-32'"),
    _UTF_16,
    _FileType(rb"(?:[\t-~]\0){4}", "UTF-16", "pass encoding='utf-16-le'"),
    _FileType(rb"(?:\0[\t-~]){4}", "UTF-16", "pass encoding='utf-16-be'"),
]


class Signatures:
    def __init__(self, file_types: list[_FileType]) -> None:
        self._file_types = file_types
        self._pattern = re.compile(b"|".join(b"(%s)" % file_type.signature for file_type in file_types), re.DOTALL)

    def check_head(self, head: bytes, path: str, remedy: str = "") -> None:
        """Raises InvalidArgumentError if `head` matches a signature. `remedy` overrides the file type's remedy."""
        if (match := self._pattern.match(head)) and match.lastindex:
            _, name, default_remedy = self._file_types[match.lastindex - 1]
            raise InvalidArgumentError(f"{path} has the unsupported file type {name}; {remedy or default_remedy}")


#: Archives and codecs that no format reads.
CONTAINERS = Signatures(_CONTAINERS)
#: All types that are not text in an ASCII-compatible encoding.
NON_TEXT = Signatures(_NON_TEXT)
#: The only types that a dataset stored in format 1 rejects.
FORMAT_1_CONTAINERS, FORMAT_1_NON_TEXT = Signatures([_ZIP]), Signatures([_UTF_16])
