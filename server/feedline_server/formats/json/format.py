"""JSON Lines, and files that hold an array or a sequence of JSON objects."""

import copy
import json
from collections.abc import Callable, Set
from typing import Self

from feedline.errors import InvalidArgumentError
from feedline.schema import FLOAT_DTYPES
from feedline.v1 import formats_pb2
from feedline_server.columnar.block import Block
from feedline_server.formats.arrow.columns import select_leaves
from feedline_server.formats.base import FormatContext
from feedline_server.formats.decoded_stream import DecodedStream, normalize_encoding
from feedline_server.formats.json.conformance import conforms_to_structure
from feedline_server.formats.json.decoder import NAN_IN_TEXT_FEATURE, SURROGATES_FEATURE, JsonDecoder
from feedline_server.formats.json.free_form import collapse_free_form
from feedline_server.formats.json.sampling import CONTEXT_DEPENDENT_VALUE, Sample, sniff_sample, to_string_array
from feedline_server.formats.json.splitter import adapt_line_decoder, detect_document_splitter
from feedline_server.formats.json.structure import (
    Path,
    Structure,
    get_item_type,
    iter_leaves,
    iter_objects,
    merge_structures,
    prune_structure,
    replace_item_type,
    set_field_type,
)
from feedline_server.formats.records.boundaries import FileLayout, RecordDecoder
from feedline_server.formats.records.format import RecordFormat
from feedline_server.formats.records.sampling import SAMPLE_BYTES, iter_samples
from feedline_server.formats.text.lines import create_line_splitter, read_text_head
from feedline_server.formats.text.sniffer import sniff_csv
from feedline_server.kernels.jit import ByteArray, Int64Array

#: With more keys than this, inference collapses free-form objects early, to bound its memory.
_MAX_KEY_COUNT = 20_000
#: A source with columns of JSON text infers its other columns, which are only metadata, from this much input.
_MAX_METADATA_INFERENCE_BYTES = 32 << 20
#: A `ReadPolicy` feature. It is pinned, so its wording must not change.
_DOCUMENT_FEATURE = "a JSON array or indented objects"


class JsonFormat(RecordFormat):
    has_lines = True

    def __init__(self, spec: formats_pb2.ReadJsonl, context: FormatContext) -> None:
        super().__init__(context)
        self._spec, self.encoding = spec, normalize_encoding(spec.encoding)
        self._json_columns, self._raw_values = context.plan_context.pin_json_columns(), None
        if self._json_columns:
            from feedline_server.formats.json.raw_values import RawValueReader

            self._raw_values = RawValueReader([*self._json_columns], self.policy)
        structure = json.loads(context.plan_context.get_or_pin("structure", self._infer_structure))
        leaves = select_leaves([*iter_leaves(structure)], context)
        self._set_decoder(JsonDecoder(spec, structure, leaves, spec.fill_null, self.policy))

    def with_projection(self, columns: Set[str]) -> Self:
        projected = copy.copy(self)
        projected._set_decoder(self._decoder.with_projection(columns))
        return projected

    def get_layout(self, stream: DecodedStream) -> FileLayout[Block]:
        return self._find_layout(stream)

    def _set_decoder(self, decoder: JsonDecoder) -> None:
        self._decoder, self.schema = decoder, decoder.schema
        decode_lines: RecordDecoder[Block] = decoder.decode_lines
        if self._raw_values:
            decode_lines = self._raw_values.add_values(decode_lines, [*decoder.schema])
        self._find_layout = self._create_layout_finder(decode_lines, is_inferring=False)

    def _create_layout_finder[T](
        self, decode_lines: RecordDecoder[T], is_inferring: bool
    ) -> Callable[[DecodedStream], FileLayout[T]]:
        """Files of the same style get the same decoder object, so that small ones can be coalesced."""
        if is_inferring and self._raw_values:
            decode_lines = self._raw_values.hide_values(decode_lines)
        decode_document, policy = adapt_line_decoder(decode_lines), self.policy

        def find_layout(stream: DecodedStream) -> FileLayout[T]:
            data_offset, head = read_text_head(stream, policy)
            if head[:2] != b'{"':
                if split := detect_document_splitter(head):
                    if is_inferring and policy.skips_errors:
                        policy.pin_feature(_DOCUMENT_FEATURE)
                    if policy.accepts_file(_DOCUMENT_FEATURE, stream.file.path):
                        return FileLayout(data_offset, split, decode_document)
                elif not policy.is_format_1:
                    _reject_delimited_table(head, stream.file.path)
            return FileLayout(data_offset, create_line_splitter(head, skip_blank=True), decode_lines)

        return find_layout

    def _infer_structure(self) -> bytes:
        """Returns the structure of the selected columns as JSON, and pins the features that the samples have."""
        structure, nan_paths, surrogate_paths = self._sample_files()
        for path, list_sizes, *_ in [*iter_leaves(structure)]:
            if (path, len(list_sizes)) in nan_paths and get_item_type(structure, path) in ("", "int64", "uint64"):
                structure = replace_item_type(structure, path, "float64")
        for name, dtype in sorted(self._spec.schema.items()):
            structure = set_field_type(structure, name, dtype) if name else structure
        if not structure:
            first_path = self.context.files.get_path(0)
            raise InvalidArgumentError(f"neither {first_path} nor any other file has a JSON field; pass schema=")
        for name, is_optional in self._json_columns.items():
            if is_optional or name in structure:
                structure = structure | {name: "string"}
        paths = {leaf.path for leaf in select_leaves([*iter_leaves(structure)], self.context)}
        structure = prune_structure(structure, paths)
        if any(get_item_type(structure, path) not in (None, *FLOAT_DTYPES) for path, _ in nan_paths):
            self.policy.pin_feature(NAN_IN_TEXT_FEATURE)
        prefixes = {path[:length] for path in surrogate_paths for length in range(len(path) + 1)}
        if self.context.skips_errors and not prefixes.isdisjoint(paths):
            self.policy.pin_feature(SURROGATES_FEATURE)
        return json.dumps(structure).encode()

    def _sample_files(self) -> Sample:
        spec, max_bytes = self._spec, int(self.settings.max_inference_bytes)
        structure: Structure = {}
        nan_paths: set[tuple[Path, int]] = set()
        surrogate_paths: set[Path] = set()
        if spec.columns and all(name in spec.schema for name in spec.columns):
            max_bytes = min(max_bytes, SAMPLE_BYTES)
        elif self._json_columns:
            max_bytes = min(max_bytes, _MAX_METADATA_INFERENCE_BYTES)

        def is_redundant(sample: Sample, data: ByteArray) -> bool:
            is_unchanged = merge_structures(structure, sample.structure) == structure
            return is_unchanged and not CONTEXT_DEPENDENT_VALUE.search(data.data)

        def collapse_structure() -> Structure:
            find_line_layout = self._create_layout_finder(to_string_array, is_inferring=True)
            named_columns = [*spec.columns, *spec.schema, *spec.fill_null]
            return collapse_free_form(
                structure, named_columns, lambda: iter_samples(self, find_line_layout, max_bytes, lambda *_: True)
            )

        nan_as_null = spec.nan_as_null or not spec.HasField("nan_as_null")

        def sniff_lines(data: ByteArray, starts: Int64Array, stops: Int64Array) -> Sample:
            # It may run ahead of the loop below. What conforms to an earlier structure cannot change a later one.
            if conforms_to_structure(data, starts, stops, structure):
                return Sample({}, set(), set())
            return sniff_sample(data, starts, stops, self.policy, nan_as_null)

        find_layout, max_key_count = self._create_layout_finder(sniff_lines, is_inferring=True), _MAX_KEY_COUNT
        for sample in iter_samples(self, find_layout, max_bytes, is_redundant):
            merged = merge_structures(structure, sample.structure)
            has_changed, structure = merged != structure, merged
            nan_paths |= sample.nan_paths
            surrogate_paths |= sample.surrogate_paths
            if has_changed and sum(len(fields) for _, fields in iter_objects(structure)) > max_key_count:
                structure, max_key_count = collapse_structure(), 2 * max_key_count
        return Sample(collapse_structure(), nan_paths, surrogate_paths)


def _reject_delimited_table(head: bytes, path: str) -> None:
    """Otherwise on_error="skip" would drop every line of a CSV file as corrupt."""
    lines = head.splitlines()[:100]
    if len(lines) > 1 and b"{" not in head and not head.lstrip().startswith((b"[", b'"')):
        text = b"\n".join(lines[: max(len(lines) - 1, 2)]).decode(errors="replace").encode() + b"\n"
        if (sniffed := sniff_csv(text, skip=0)) and len(sniffed.types) > 1:
            raise InvalidArgumentError(f"{path} is a delimited table, which is unsupported here; use read_csv")
