"""The sources that read multiple files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from feedline._builder.fill_null import FillNull, build_fill_null_map
from feedline._builder.records import build_schema_map
from feedline.dataset import Dataset
from feedline.errors import InvalidArgumentError

type Path = str | os.PathLike[str]
#: A file, a directory, a glob or a list of them, on the server.
type Paths = Path | Iterable[Path]
type OptionalNames = Sequence[str] | None
#: The dtypes of some columns.
type DtypeMapping = Mapping[str, Any] | None


class FileOptions(TypedDict, total=False):
    """The keyword arguments of all file sources. A part is a file, a Parquet row group or an Arrow record batch."""

    #: Whether to read the parts in a random order. `seed` and `reshuffle` control it as in `shuffle`.
    shuffle_parts: bool
    seed: int
    reshuffle: bool | None
    #: The number of parts to read concurrently, taking rows from them round-robin.
    interleave: int
    #: "skip" drops corrupt records, and counts and logs them.
    on_error: Literal["error", "skip"]
    #: With "skip": the fraction of dropped rows above which the stream fails.
    max_error_rate: float
    #: The directories that the file names of row origins are relative to, if not those that `paths` names.
    base_directories: Sequence[str]
    #: Whether directories named key=value become columns (default True).
    partitions: bool


def read_npy(paths: Paths, **options: Unpack[FileOptions]) -> Dataset:
    """Reads slices of .npy arrays along their first axis, in the column `value`.

    `paths` and `options` are as in `read_parquet`.
    """
    return _create_source("read_npy", paths, options)


def read_parquet(
    paths: Paths,
    columns: OptionalNames = None,
    *,
    fill_null: FillNull = None,
    allow_missing: bool = False,
    flatten_tensors: bool = False,
    **options: Unpack[FileOptions],
) -> Dataset:
    """Reads the rows of Parquet files.

    Args:
        paths: A file, a directory, a glob or a list of them, under the server's data roots.
        columns: The columns to read (default: all). A nested field has a dotted name.
        fill_null: The replacement for a missing integer or bool: one value, or a value by column name.
        allow_missing: Whether a column that some files lack has missing values in their rows, instead of failing.
        flatten_tensors: Whether to read tensor columns as flat lists.
        options: The options of all file sources: `shuffle_parts`, `seed`, `reshuffle`, `interleave`, `on_error`,
            `max_error_rate`, `base_directories` and `partitions`. See `FileOptions`.
    """
    table_fields = _build_table_fields(columns, fill_null)
    return _create_source(
        "read_parquet", paths, options, allow_missing=allow_missing, flatten_tensors=flatten_tensors, **table_fields
    )


def read_delta(
    path: Path,
    columns: OptionalNames = None,
    *,
    version: int | None = None,
    fill_null: FillNull = None,
    **options: Unpack[FileOptions],
) -> Dataset:
    """Reads one version of a Delta Lake table. The other arguments are as in `read_parquet`.

    Args:
        path: The table's directory or bucket URL.
        version: The table's version (default: the newest when the dataset is created).
    """
    fields = _build_table_fields(columns, fill_null)
    return Dataset(
        "read_delta", path=os.fspath(path), version=version, options=_check_options("read_delta", options), **fields
    )


def read_arrow(
    paths: Paths,
    columns: OptionalNames = None,
    *,
    fill_null: FillNull = None,
    allow_missing: bool = False,
    flatten_tensors: bool = False,
    **options: Unpack[FileOptions],
) -> Dataset:
    """Reads Arrow IPC files, Feather files or a `save_to_disk` directory. The arguments are as in `read_parquet`."""
    table_fields = _build_table_fields(columns, fill_null)
    return _create_source(
        "read_arrow", paths, options, allow_missing=allow_missing, flatten_tensors=flatten_tensors, **table_fields
    )


def read_files(
    paths: Paths,
    label: Literal["folder"] | None = None,
    *,
    label_depth: int | None = None,
    classes: OptionalNames = None,
    columns: OptionalNames = None,
    **options: Unpack[FileOptions],
) -> Dataset:
    """Reads each file as one row, in the columns `path` and `data`.

    `paths` and `options` are as in `read_parquet`.

    Args:
        label: "folder" adds the column `label`: the index of the file's class directory in `classes`.
        label_depth: The depth of the class directory: 1 is the first below the root, and -1 is the file's parent.
        classes: The class names in label order (default: the sorted directory names).
        columns: The columns to produce (default: all). Without `data`, no file is read.
    """
    return _create_source(
        "read_files",
        paths,
        options,
        label=label,
        label_depth=label_depth,
        classes=classes,
        **_build_table_fields(columns),
    )


def read_tfrecord(paths: Paths, *, index: bool | None = None, **options: Unpack[FileOptions]) -> Dataset:
    """Reads the records of TFRecord files, in the column `record`.

    `index=False` skips the scan of the files at creation, and makes the source sequential. `paths` and `options` are as
    in `read_parquet`.
    """
    return _create_source("read_tfrecord", paths, options, index=index)


def read_webdataset(
    paths: Paths,
    columns: OptionalNames = None,
    *,
    schema: DtypeMapping = None,
    allow_missing: bool = False,
    fill_null: FillNull = None,
    index: bool | None = None,
    raw_sparse_members: bool = False,
    **options: Unpack[FileOptions],
) -> Dataset:
    """Reads the samples of tar files, as `__key__` and a bytes column for each field.

    `paths`, `fill_null` and `options` are as in `read_parquet`.

    Args:
        columns: The fields to read (default: those of the first samples).
        schema: The dtypes of fields to parse as text, such as `{"cls": "int64"}`.
        allow_missing: Whether a field that a sample lacks is a missing value instead of an error.
        index: False skips the scan of the files at creation, and makes the source sequential.
        raw_sparse_members: Whether to return a sparse tar member as stored (map and data) instead of failing.
    """
    table_fields = _build_table_fields(columns, fill_null, schema) | {"raw_sparse_members": raw_sparse_members}
    return _create_source("read_webdataset", paths, options, allow_missing=allow_missing, index=index, **table_fields)


def read_megatron(
    paths: Paths, *, length: int | None = None, stride: int | None = None, **options: Unpack[FileOptions]
) -> Dataset:
    """Reads Megatron .bin and .idx file pairs, in the column `tokens`.

    `paths` and `options` are as in `read_parquet`.

    Args:
        length: Splits each file into windows of this many tokens. By default a row is a document.
        stride: The number of tokens between the starts of consecutive windows (default: `length`).
    """
    return _create_source("read_megatron", paths, options, length=length, stride=stride)


def read_csv(
    paths: Paths,
    columns: OptionalNames = None,
    *,
    schema: DtypeMapping = None,
    fill_null: FillNull = None,
    delimiter: str | None = None,
    header: bool | None = None,
    header_rows: int | None = None,
    skip_rows: int | None = None,
    skip_footer: int | None = None,
    skip_blank: bool | None = None,
    quote: str | None = None,
    escape: str | None = None,
    null_values: OptionalNames = None,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str | None = None,
    index: bool | None = None,
    **options: Unpack[FileOptions],
) -> Dataset:
    """Reads the rows of CSV or TSV files.

    `paths`, `columns`, `fill_null` and `options` are as in `read_parquet`.

    Args:
        schema: The dtypes of some columns. The others are inferred.
        delimiter: One ASCII character (default: detected in each file).
        header: Whether the files have a header (default True). Without one, the columns are column0, column1, ...
        header_rows: The number of header rows, whose fields are joined with dots (default 1).
        skip_rows: The number of lines to skip at the start of each file (default: title lines are detected).
        skip_footer: The number of non-blank lines to drop at the end of each file.
        skip_blank: Whether to drop a row whose fields are all empty. By default such a row is usually an error.
        quote: The quote character (default '"'), or "" to disable quoting.
        escape: The character that escapes the next one. By default a quote is escaped by doubling it.
        null_values: The field values that mean a missing value in any column.
        decimal: The decimal separator: "." (the default) or ",".
        thousands: The thousands separator (default: none).
        encoding: The name of a Python codec (default UTF-8).
        index: Whether to scan the files at creation, which makes the source indexed (default: if a global shuffle
            needs it). The files must be uncompressed UTF-8.
    """
    return _create_source(
        "read_csv",
        paths,
        options,
        delimiter=delimiter,
        header=header,
        header_rows=header_rows,
        skip_rows=skip_rows,
        skip_footer=skip_footer,
        skip_blank=skip_blank,
        quote=quote,
        escape=escape,
        null_values=[null_values] if isinstance(null_values, str) else null_values,
        decimal=decimal,
        thousands=thousands,
        encoding=encoding,
        index=index,
        **_build_table_fields(columns, fill_null, schema),
    )


def read_jsonl(
    paths: Paths,
    columns: OptionalNames = None,
    *,
    schema: DtypeMapping = None,
    fill_null: FillNull = None,
    encoding: str | None = None,
    nan_as_null: bool | None = None,
    replace_surrogates: bool | None = None,
    index: bool | None = None,
    **options: Unpack[FileOptions],
) -> Dataset:
    """Reads the objects of JSON Lines files or of top-level JSON arrays.

    Nested records become columns with dotted names. Free-form objects, such as tool arguments, stay JSON text. `paths`,
    `columns`, `fill_null` and `options` are as in `read_parquet`.

    Args:
        schema: The dtypes of some columns. The others are inferred.
        encoding: The name of a Python codec (default UTF-8).
        nan_as_null: Whether NaN in a text column is a missing value instead of the text "NaN".
        replace_surrogates: Whether an unpaired surrogate escape becomes U+FFFD instead of a corrupt record.
        index: As in `read_csv`.
    """
    return _create_source(
        "read_jsonl",
        paths,
        options,
        encoding=encoding,
        nan_as_null=nan_as_null,
        replace_surrogates=replace_surrogates,
        index=index,
        **_build_table_fields(columns, fill_null, schema),
    )


def read_text(
    paths: Paths,
    columns: OptionalNames = None,
    *,
    schema: DtypeMapping = None,
    fill_null: FillNull = None,
    skip_blank: bool = False,
    encoding: str | None = None,
    index: bool | None = None,
    **options: Unpack[FileOptions],
) -> Dataset:
    """Reads the lines of text files, in the column `text`.

    `paths`, `columns`, `fill_null` and `options` are as in `read_parquet`.

    Args:
        schema: The dtype of `text`, such as `{"text": "bytes"}` (default string).
        skip_blank: Whether to drop lines that contain only whitespace.
        encoding: The name of a Python codec (default UTF-8).
        index: As in `read_csv`.
    """
    table_fields = _build_table_fields(columns, fill_null, schema) | {"index": index}
    return _create_source("read_text", paths, options, skip_blank=skip_blank, encoding=encoding, **table_fields)


def _create_source(kind: str, paths: Paths, options: FileOptions, **fields: Any) -> Dataset:
    names = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    return Dataset(kind, paths=names, options=_check_options(kind, options), **fields)


def _check_options(kind: str, options: FileOptions) -> dict[str, Any] | None:
    """Returns the options that are set."""
    for name in options.keys() - FileOptions.__optional_keys__:
        raise TypeError(f"{kind}() got an unexpected keyword argument {name!r}")
    return {name: value for name, value in options.items() if value is not None} or None


def _build_table_fields(
    columns: OptionalNames, fill_null: FillNull = None, schema: DtypeMapping = None
) -> dict[str, Any]:
    fields: dict[str, Any] = {"fill_null": build_fill_null_map(fill_null) or None}
    if columns is not None:
        if not len(columns):
            raise InvalidArgumentError("columns is empty; name at least one, or omit it to read all columns")
        fields["columns"] = [columns] if isinstance(columns, str) else list(columns)
    if schema is not None:
        fields["schema"] = build_schema_map(schema)
    return fields
