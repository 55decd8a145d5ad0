"""Digests of unoptimized nodes and their pins. Stored states depend on every field name and constant here."""

from typing import Any, NamedTuple

from feedline.v1.state_pb2 import Fingerprint
from feedline.v1.store_pb2 import Pins
from feedline_server.common.digest import compute_digest, copy_without_fields
from feedline_server.operators.batch import Batch
from feedline_server.plan.context import CONTENT_PIN_PREFIX
from feedline_server.plan.node import Node


class _Digests(NamedTuple):
    """The digests of a node together with all upstream nodes."""

    spec: str
    data: str
    #: `data` without the pins that format 1 lacks.
    format_1_data: str


class Fingerprinter:
    def __init__(self) -> None:
        self._digests: dict[Node[Any], _Digests] = {}

    def add_node(self, node: Node[Any], pins: Pins) -> tuple[str, str]:
        """Returns the `digest` and `cache_key` for `node`, whose inputs must have been added."""
        input_nodes = *node.inputs, *node.side_inputs
        inputs = [self._digests[input_node] for input_node in input_nodes]
        pins_digest, format_1_pins_digest = _compute_pins_digests(pins)
        self._digests[node] = digests = _Digests(
            compute_digest(node.get_canonical_spec(), node.kind, *(upstream.spec for upstream in inputs)),
            _combine_digests(*(upstream.data for upstream in inputs), pins_digest),
            _combine_digests(*(upstream.format_1_data for upstream in inputs), format_1_pins_digest),
        )
        digest = compute_digest(None, digests.spec, digests.data)
        versions_digest = compute_digest(copy_without_fields(pins.versions, "changed"))
        return digest, compute_digest(None, digest, versions_digest, *(upstream.cache_key for upstream in input_nodes))

    def get_fingerprints(self, output: Node[Any]) -> tuple[Fingerprint, Fingerprint]:
        """Returns the plan's fingerprint, and the fingerprint that a dataset first stored in format 1 keeps.

        The size of a final batch is excluded, so that a state resumes with any batch size.
        """
        spec, data, format_1_data = self._digests[output]
        if isinstance(output, Batch):
            spec = compute_digest(
                copy_without_fields(output.spec, "size"), "final batch", self._digests[output.input].spec
            )
        return Fingerprint(spec=spec, data=data), Fingerprint(spec=spec, data=format_1_data)


def _compute_pins_digests(pins: Pins) -> tuple[str, str]:
    """Returns the digest of `pins`, and that of the pins that format 1 has. The digest of no pins is empty."""
    pins = copy_without_fields(pins, "versions", "base_directories", "classes")
    digest = compute_digest(pins) if pins.ListFields() else ""
    content_pins = [name for name in pins.inferred if name.startswith(CONTENT_PIN_PREFIX)]
    if not content_pins and not pins.checksum_digest:
        return digest, digest
    pins.ClearField("checksum_digest")
    for name in content_pins:
        del pins.inferred[name]
    return digest, compute_digest(pins) if pins.ListFields() else ""


def _combine_digests(*digests: str) -> str:
    """A single non-empty digest is returned as it is, so adding a node without pins keeps the data digest."""
    non_empty = [*filter(None, digests)]
    return compute_digest(None, *non_empty) if len(non_empty) > 1 else "".join(non_empty)
