"""Determines how Lightning uses the pass that it is starting. Lightning calls a Feed directly, without an adapter."""

import math
from typing import Any, NamedTuple

from feedline._wire.state import State
from feedline.torch.callers import find_frames


class LightningPass(NamedTuple):
    #: Without a length, it fetches this many of the Feed's batches early, on the training thread.
    prefetch_count: int = 0
    #: It fetches early from a loader around the Feed, so the number of untrained elements is unknown.
    prefetches_loader: bool = False
    #: It expects every evaluation to begin at the first element, also after a sanity check that stopped early.
    is_evaluating: bool = False
    #: It is continuing from a checkpoint.
    is_resuming: bool = False
    #: The Feed's state in a checkpoint from the end of an epoch, which Lightning does not load.
    unloaded_state: State | None = None
    #: It trains on the Feed itself, and not on a loader around it.
    trains_directly: bool = False


def inspect_lightning_pass(feed: Any) -> LightningPass | None:
    """Returns None unless Lightning is the caller. On a resume, also rewinds Lightning to its last optimizer step."""
    fetchers = (frame.f_locals.get("self") for frame in find_frames(".loops.fetchers"))
    if (fetcher := next((fetcher for fetcher in fetchers if hasattr(fetcher, "combined_loader")), None)) is None:
        return None
    if any(find_frames(".loops.evaluation_loop")) or any(find_frames(".loops.prediction_loop")):
        return LightningPass(is_evaluating=True)
    fit_loop = next((frame.f_locals.get("self") for frame in find_frames(".loops.fit_loop")), None)
    is_resuming, loader = getattr(fit_loop, "is_resuming", False), fetcher.combined_loader
    has_length = (min if loader._mode == "min_size" else max)(loader.limits) < math.inf
    prefetch_count = 0 if has_length else getattr(fetcher, "prefetch_batches", 0)
    if not any(iterable is feed for iterable in loader.flattened):
        return LightningPass(prefetches_loader=prefetch_count > 0, is_resuming=is_resuming)
    if not is_resuming:
        return LightningPass(prefetch_count, trains_directly=True)
    _rewind_to_optimizer_step(fit_loop)
    unloaded_state = _find_unloaded_state(fit_loop, loader, feed)
    return LightningPass(prefetch_count, is_resuming=True, unloaded_state=unloaded_state, trains_directly=True)


def count_unsaved_batches() -> int:
    """If Lightning is saving a checkpoint, returns how many begun batches no optimizer step has included. Else 0."""
    for frame in find_frames(".loops.fit_loop"):
        if frame.f_code.co_name == "on_save_checkpoint":
            fit_loop = frame.f_locals["self"]
            progress = fit_loop.epoch_loop.batch_progress.current
            return int(progress.ready - progress.processed) + _count_accumulated_batches(fit_loop)
    return 0


def _count_accumulated_batches(fit_loop: Any) -> int:
    """Returns the number of batches that this epoch has processed since its last optimizer step."""
    loop, batches_per_step = fit_loop.epoch_loop, fit_loop.trainer.accumulate_grad_batches
    step_count = loop.automatic_optimization.optim_progress.optimizer.step.current.completed
    batch_count: int = loop.batch_progress.current.processed - step_count * batches_per_step
    return batch_count if 0 < batch_count < batches_per_step else 0


def _rewind_to_optimizer_step(fit_loop: Any) -> None:
    """Makes Lightning's restored counters agree with the Feed's state, which excludes the accumulated batches."""
    batch_count, progress = _count_accumulated_batches(fit_loop), fit_loop.epoch_loop.batch_progress
    for tracker in (progress.current, progress.total):
        tracker.load_state_dict({name: count - batch_count for name, count in tracker.state_dict().items()})


def _find_unloaded_state(fit_loop: Any, loader: Any, feed: Any) -> State | None:
    states: list[State] = fit_loop._combined_loader_states_to_load
    stateful_loaders = [iterable for iterable in loader.flattened if hasattr(iterable, "load_state_dict")]
    return states[stateful_loaders.index(feed)] if len(states) == len(stateful_loaders) else None
