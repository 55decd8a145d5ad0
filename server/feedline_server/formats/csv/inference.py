"""Infers the types of CSV columns from samples of their fields."""

from collections.abc import Callable, Collection, Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from feedline.errors import InvalidArgumentError
from feedline_server.formats.text.sniffer import sniff_field_types
from feedline_server.formats.text.values import NumberFormat, parse_values, replace_null_markers

#: The fields of each column, as strings.
type _Sample = Mapping[str, pa.Array]

#: The dtypes to try for each of the sniffer's types, narrowest first.
_CANDIDATE_DTYPES = {"BOOLEAN": ["bool"], "DOUBLE": ["int64", "uint64", "float64"], "VARCHAR": []}
_FORMATTED_NUMBER = r"^[-\x{2212}(]?\p{Nd}+([.,'\p{Zs}]\p{Nd}{3})*([.,\x{FF0E}]\p{Nd}+)?[-)]?$"


class TypeInferrer:
    def __init__(
        self,
        names: Iterable[str],
        declared_types: Mapping[str, str],
        null_markers: Collection[str],
        number_format: NumberFormat,
    ) -> None:
        self._declared_types, self._null_markers, self._number_format = declared_types, null_markers, number_format
        #: A dtype is empty while its column has had only missing values.
        self._dtypes = {name: declared_types.get(name, "") for name in names}
        #: The columns that have had a non-null field.
        self.populated_columns: set[str] = set()

    def infer_types(self, read_samples: Callable[[], Iterable[_Sample]]) -> dict[str, str]:
        """Returns the narrowest dtype that represents each column without loss.

        A widened type must also fit the earlier samples, so they are read again until no type changes.
        """
        dtypes = self._dtypes
        needs_pass = not all(dtypes.values())
        while needs_pass:
            needs_pass = False
            for sample_index, sample in enumerate(read_samples()):
                _reject_repeated_header(sample)
                self.populated_columns |= {name for name, fields in sample.items() if fields.null_count < len(fields)}
                for name, dtype in self._widen_types(sample).items():
                    needs_pass |= bool(sample_index and dtypes[name] and dtype != "string")
                    dtypes[name] = dtype
                if all(dtype == "string" or name in self._declared_types for name, dtype in dtypes.items()):
                    break
        return {name: dtype or "string" for name, dtype in dtypes.items()}

    def accepts_sample(self, sample: _Sample) -> bool:
        """Whether all fields of `sample` fit the types inferred so far."""
        return not self._find_mismatched_columns(sample)

    def _can_parse(self, fields: pa.Array, dtype: str) -> bool:
        return parse_values(fields, dtype, True, self._null_markers, self._number_format) is not None

    def _find_mismatched_columns(self, sample: _Sample) -> dict[str, pa.Array]:
        """Returns the columns that do not fit their current types, with their null markers replaced."""
        columns = {
            name: replace_null_markers(sample[name], self._null_markers)
            for name, dtype in self._dtypes.items()
            if name not in self._declared_types and not (dtype and self._can_parse(sample[name], dtype))
        }
        return {name: fields for name, fields in columns.items() if fields.null_count < len(fields)}

    def _widen_types(self, sample: _Sample) -> dict[str, str]:
        """Returns a new dtype for each column that needs one."""
        mismatched = self._find_mismatched_columns(sample)
        arrays = [*map(self._number_format.remove_grouping, mismatched.values())]
        if self._number_format.decimal == ",":
            arrays = [pc.replace_substring(fields, ",", ".") for fields in arrays]
        widened = {}
        for name, sniffed_type in zip(mismatched, sniff_field_types(arrays) if arrays else (), strict=True):
            candidates = _CANDIDATE_DTYPES[sniffed_type]
            if current := self._dtypes[name]:
                candidates = candidates[candidates.index(current) + 1 :] if current in candidates else []
            widened[name] = next((dtype for dtype in candidates if self._can_parse(sample[name], dtype)), "string")
            if widened[name] == "string":
                _reject_ambiguous_numbers(name, mismatched[name])
        return widened


def _reject_repeated_header(sample: _Sample) -> None:
    """Concatenated files have their headers among the rows, which would make every column a string."""
    is_header = None
    for name, fields in sample.items():
        is_header = pc.equal(fields, name) if is_header is None else pc.and_(is_header, pc.equal(fields, name))
        if not pc.any(is_header).as_py():
            return
    if len(sample) > 1:
        raise InvalidArgumentError(
            "a row repeats the header, as in concatenated files; read the separate files, or remove those rows. "
            "If they are data, declare every column's type in schema="
        )


def _reject_ambiguous_numbers(name: str, fields: pa.Array) -> None:
    """The field 1,234 may be a decimal fraction, an integer or a list, so neither a number nor a string is safe."""
    if pc.all(pc.match_substring_regex(fields, _FORMATTED_NUMBER)).as_py():
        for field in fields.filter(pc.match_substring_regex(fields, r"[^0-9.-]|-$"))[:1].to_pylist():
            raise InvalidArgumentError(
                f"column {name!r} has numbers such as {field!r}, whose format is ambiguous; pass the digit separator "
                f"as thousands=, pass decimal=',' for a decimal comma, or keep the text with "
                f"schema={{{name!r}: 'string'}}"
            )
