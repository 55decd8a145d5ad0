"""The table of the first rows. The spec's decoders tell which columns are audio, and which annotate an image."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline._wire.info import DatasetInfo
from feedline_server.cli.reporting.audio import AudioClip, create_audio_clip
from feedline_server.cli.reporting.overlays import Overlay
from feedline_server.cli.reporting.sample import Sample
from feedline_server.cli.reporting.thumbnails import Thumbnail, create_thumbnails
from feedline_server.cli.reporting.times import format_times
from feedline_server.common.readable import to_readable_json
from feedline_server.common.terminal import escape_control_characters

_MAX_TABLE_ROWS = 10
_MAX_VALUES_PER_CELL = 16
_MAX_THUMBNAILS = 400
#: An audio clip counts as this many thumbnails.
_AUDIO_COST = 20


class TableCell(NamedTuple):
    text: str = ""
    thumbnails: Sequence[Thumbnail] = ()
    audio: AudioClip | None = None


def build_table(info: DatasetInfo, sample: Sample) -> list[list[TableCell]]:
    nodes = info.spec.nodes if info.spec else ()
    specs = [
        getattr(node, kind) for node in nodes if (kind := node.WhichOneof("op")) in ("decode_image", "decode_audio")
    ]
    decoders = {spec.output or spec.column: spec for spec in specs}
    table, budget = [], _MAX_THUMBNAILS
    for row in _list_rows(sample):
        table.append(cells := list[TableCell]())
        for name, value in row.items():
            cell = _create_media_cell(name, row, decoders.get(name)) if budget > 0 else TableCell()
            budget -= len(cell.thumbnails) + _AUDIO_COST * bool(cell.audio)
            if (unit := sample.schema[name].unit) and isinstance(value, np.ndarray | np.integer):
                value = format_times(value, unit).tolist()  # type: ignore[arg-type]
            cells.append(cell if cell.thumbnails or cell.audio else TableCell(format_value(value)))
    return table


def format_value(value: Any) -> str:
    preview = to_readable_json(np.array(value, object) if isinstance(value, list) else value, _MAX_VALUES_PER_CELL)
    return escape_control_characters(preview if isinstance(preview, str) else json.dumps(preview, ensure_ascii=False))


def _list_rows(sample: Sample) -> list[dict[str, Any]]:
    row_count = min(sample.row_count, _MAX_TABLE_ROWS)
    return [{name: values[row] for name, values in sample.columns.items()} for row in range(row_count)]


def _create_media_cell(name: str, row: Mapping[str, Any], decoder: Any) -> TableCell:
    value = row[name]
    if decoder is None or not isinstance(value, np.ndarray):
        return TableCell(thumbnails=create_thumbnails(value))
    if hasattr(decoder, "sample_rate"):
        sample_rate = decoder.sample_rate or int(np.max(row.get(f"{name}_sample_rate", 0)))
        is_playable = sample_rate > 0 and value.dtype.kind == "f" and value.ndim == 1 + (decoder.channels > 1)
        samples = value[: row.get(f"{name}_length")] if is_playable else ()
        return TableCell(audio=create_audio_clip(np.asarray(samples), sample_rate) if len(samples) else None)
    masks, boxes = (
        [array for name in names if isinstance(array := row.get(name.removesuffix(".bytes")), np.ndarray)]
        for names in (decoder.masks, decoder.boxes)
    )
    overlay = Overlay(masks, boxes, decoder.box_format or "xyxy") if masks or boxes else None
    return TableCell(thumbnails=create_thumbnails(value, decoder.color == "bgr", overlay))
