"""Uses DuckDB to detect CSV dialects, field types and JSON structure in samples of text."""

import functools
import json
import tempfile
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.csv

from feedline.errors import ResourceExhaustedError


class SniffResult(NamedTuple):
    delimiter: str
    skipped_row_count: int
    has_header: bool
    types: list[str]


@functools.cache
def _get_connection() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False, "temp_directory": ""})


def sniff_csv(text: bytes, **options: Any) -> SniffResult | None:
    """Calls DuckDB's sniff_csv with `options`. Returns None if no dialect fits."""
    options = {"comment": "", "sample_size": -1, "max_line_size": max(len(text) + 1, 1 << 16), **options}
    query = "select Delimiter, SkipRows, HasHeader, Columns from sniff_csv($path{})"
    try:
        with tempfile.NamedTemporaryFile(suffix=".csv") as file, _get_connection().cursor() as cursor:
            file.write(text)
            file.flush()
            parameters = "".join(f", {name}=${name}_" for name in options)
            values = {"path": file.name} | {f"{name}_": value for name, value in options.items()}
            ((delimiter, skipped_row_count, has_header, columns),) = cursor.execute(
                query.format(parameters), values
            ).fetchall()
    except duckdb.InvalidInputException:
        return None
    except OSError as error:
        raise ResourceExhaustedError(f"cannot write a sample to {tempfile.gettempdir()}: {error.strerror}") from None
    return SniffResult(delimiter, skipped_row_count, has_header, [column["type"] for column in columns])


def sniff_field_types(columns: list[pa.Array]) -> list[str]:
    """Returns "BOOLEAN", "DOUBLE" (for any numbers) or "VARCHAR" for each array of strings."""
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.table(columns, [f"c{index}" for index in range(len(columns))]), sink)
    dialect = {"delim": ",", "quote": '"', "escape": '"', "header": True, "skip": 0}
    result = sniff_csv(sink.getvalue().to_pybytes(), auto_type_candidates=["BOOLEAN", "DOUBLE", "VARCHAR"], **dialect)
    return result.types if result else ["VARCHAR"] * len(columns)


def sniff_json_structure(lines: pa.Array) -> Any:
    """Returns the merged structure of `lines`, or None if one is invalid.

    An object is a dict, an array is a list of one item, and a scalar is a type name. Mixed types are "JSON".
    """
    with _get_connection().cursor() as cursor:
        cursor.register("lines", pa.table({"line": lines}))
        try:
            ((structure,),) = cursor.execute("select json_group_structure(line::JSON) from lines").fetchall()
            return json.loads(structure)
        except duckdb.InvalidInputException, duckdb.ConversionException, RecursionError:
            return None
