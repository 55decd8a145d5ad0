"""Converts a Feed's batch to the keyword arguments of a transformers model."""

import inspect
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from feedline._builder.labels import IGNORE_INDEX
from feedline._wire.values import Element
from feedline.errors import InvalidArgumentError

_RENAMED_COLUMNS = {"tokens": "input_ids", "label": "labels"}
_INT64_INPUTS = ("input_ids", "labels", "position_ids")
#: The inputs that a `forward` with `**kwargs` receives even though it does not name them.
_STANDARD_INPUTS = frozenset(
    [*_INT64_INPUTS, "attention_mask", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"]
)


class PaddingInputs(dict[str, Any]):
    """Inputs that have only padding rows. The model must run, because the other ranks wait for it."""


class ModelBatch(NamedTuple):
    inputs: dict[str, Any]
    #: The number of rows that are not padding, or None unless the batch was read with tail="pad".
    row_count: int | None


class InputConverter:
    """Renames, casts and selects columns, as Trainer's collator does.

    Args:
        label_names: The columns that Trainer passes in addition to the parameters of the model's `forward`.
        keeps_unused_columns: Whether the model also receives the columns that it does not name.
        is_data_parallel: Whether torch.nn.DataParallel splits each input over the GPUs of this process.
    """

    def __init__(
        self, model: Any, label_names: Collection[str], keeps_unused_columns: bool, is_data_parallel: bool
    ) -> None:
        base_model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT hides the signature.
        parameters = inspect.signature(base_model.forward).parameters
        self._accepted_names = {*parameters, *label_names}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            self._accepted_names |= _STANDARD_INPUTS
        self._keeps_unused_columns, self._is_data_parallel = keeps_unused_columns, is_data_parallel
        #: Such a transformers model, for example one with ALiBi, has no way to keep packed documents apart.
        self._ignores_boundaries = isinstance(base_model, PreTrainedModel) and parameters.keys() & {
            "input_ids",
            "position_ids",
            "seq_idx",
        } == {"input_ids"}

    def convert_batch(self, batch: Element, is_last: bool) -> ModelBatch:
        """`is_last`: whether the batch is in the last step of its epoch, the only one that can have padding rows."""
        inputs, row_count = _remove_padding_rows(batch, is_last)
        for column, name in _RENAMED_COLUMNS.items():
            if column in inputs and name not in inputs and self._accepted_names & {column, name} == {name}:
                inputs[name] = inputs.pop(column)
        for name in _INT64_INPUTS:
            if _is_integer_tensor(inputs.get(name)):
                inputs[name] = inputs[name].long()
        if "input_ids" in inputs:
            self._add_attention_inputs(inputs)
        if "seq_idx" in inputs and self._ignores_boundaries:
            raise InvalidArgumentError(
                "the model's forward method takes neither position_ids nor seq_idx, so it would attend across packed "
                "documents; use batch(size, pad=...) or bucket, without pack and padding_free"
            )
        if "seq_idx" in inputs and self._is_data_parallel:
            raise InvalidArgumentError(
                "this process has several GPUs, so DataParallel would split the cu_seq_lens_q of a packed batch apart "
                "from its tokens; start one process for each GPU with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
            )
        if "seq_idx" in inputs and "use_cache" in self._accepted_names:
            inputs["use_cache"] = False  # With a KV cache, attention would cross the boundaries of documents.
        if not self._keeps_unused_columns:
            inputs = {name: value for name, value in inputs.items() if name in self._accepted_names}
        if not inputs:
            raise InvalidArgumentError(
                f"the model takes none of the columns {[*batch]}; rename them to parameters of its forward method, "
                "or set remove_unused_columns=False"
            )
        if row_count != 0:
            return ModelBatch(inputs, row_count)
        if _is_integer_tensor(inputs.get("labels")) and inputs["labels"].ndim > 1:
            inputs["labels"] = torch.full_like(inputs["labels"], IGNORE_INDEX)  # Trainer counts all ranks' labels.
        return ModelBatch(PaddingInputs(inputs), 0)

    def _add_attention_inputs(self, inputs: dict[str, Any]) -> None:
        """Translates the columns that `pack` and a padded `batch` add, unless the model takes them as they are."""
        unused_names = inputs.keys() - self._accepted_names
        if "position_ids" in inputs or "attention_mask" in inputs:
            return
        if {"segment_ids", "positions"} <= unused_names:
            inputs.update(_build_packed_inputs(inputs.pop("positions").long(), inputs.get("labels")))
        elif unused_names & {"segment_ids", "segment_lengths"}:
            raise InvalidArgumentError(
                "the packs have no `positions` column, so the model would attend across documents; "
                "end the pipeline with pack(...).batch(size, padding_free=True)"
            )
        elif length_names := unused_names & {"tokens_length", "input_ids_length"}:
            lengths = inputs.pop(min(length_names))
            token_indices = torch.arange(inputs["input_ids"].shape[-1], device=lengths.device)
            inputs["attention_mask"] = (token_indices < lengths[..., None]).long()


def _remove_padding_rows(batch: Element, is_last: bool) -> tuple[dict[str, Any], int | None]:
    """Returns the columns without `_valid`, and the number of valid rows. A batch without any keeps its rows."""
    columns = dict(batch)
    if (is_valid := columns.pop("_valid", None)) is None:
        return columns, None
    if is_valid.ndim == 0:  # Without a final batch, as after `bucket`, a whole element is valid or padding.
        row_counts = (len(value) for value in columns.values() if _has_rows(value))
        return columns, next(row_counts, 1) if not is_last or is_valid else 0
    row_count = int(is_valid.sum()) if is_last else len(is_valid)
    if not 0 < row_count < len(is_valid):
        return columns, row_count
    if "cu_seq_lens_q" not in columns:
        return {name: value[:row_count] if _has_rows(value) else value for name, value in columns.items()}, row_count
    # The rows of a padding-free batch are its sequences.
    token_shape, token_count = columns["input_ids"].shape, int(columns["cu_seq_lens_q"][row_count])
    for name, value in columns.items():
        if getattr(value, "shape", None) == token_shape:
            columns[name] = value[:, :token_count]
        elif _has_rows(value):
            columns[name] = value[: row_count + name.startswith("cu_seq_lens_")]
    return columns, row_count


def _build_packed_inputs(position_ids: Any, labels: Any) -> dict[str, Any]:
    """Returns the inputs that keep the documents of fixed-length packs apart, in every attention implementation."""
    is_start = position_ids == 0
    is_start[..., 0] = True
    start_indices = is_start.flatten().nonzero().flatten()
    boundaries = torch.nn.functional.pad(start_indices, (0, 1), value=is_start.numel()).int()
    max_length = int(boundaries.diff().max())
    return {
        "position_ids": position_ids,
        "seq_idx": (is_start.flatten().cumsum(0) - 1).int().view_as(position_ids),
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": max_length,
        "max_length_k": max_length,
    } | ({} if labels is None else {"labels": labels.masked_fill(is_start, IGNORE_INDEX)})


def _has_rows(value: Any) -> bool:
    return isinstance(value, list) or (torch.is_tensor(value) and value.layout == torch.strided and value.ndim > 0)


def _is_integer_tensor(value: Any) -> bool:
    return bool(torch.is_tensor(value) and not value.is_floating_point() and value.dtype != torch.bool)
