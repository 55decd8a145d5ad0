"""The Peek call: a few elements as human-readable JSON values."""

import asyncio
import math
import time
from contextlib import aclosing

from feedline.schema import Schema, schema_to_proto
from feedline.v1 import service_pb2 as pb
from feedline_server.common.readable import to_full_json, to_readable_json, to_summary_json
from feedline_server.common.settings import MIB
from feedline_server.common.validation import select_columns
from feedline_server.service.frame_pipeline import produce_frames
from feedline_server.store.catalog import get_version
from feedline_server.streaming.dataset_manager import DatasetManager
from feedline_server.streaming.frame_producer import FrameProducer
from feedline_server.streaming.open_stream import fetch_external_states, make_start_position
from feedline_server.streaming.positions import create_context
from feedline_server.streaming.sharding import ShardOptions, apply_global_batch_size
from feedline_server.wire.frame_encoder import EncodingOptions, Frame

_DEFAULT_LIMIT, _MAX_LIMIT = 5, 1000
#: No element is added to a larger response.
_MAX_RESPONSE_BYTES = 2 * MIB
#: How long Peek searches for another element once it has one.
_NEXT_ELEMENT_TIMEOUT_SECONDS = 2.0


async def peek_elements(dataset_manager: DatasetManager, request: pb.PeekRequest) -> pb.PeekResponse:
    pool = dataset_manager.environment.scheduler.planning
    producer, selected_schema = await asyncio.wrap_future(pool.submit(_open_producer, dataset_manager, request))
    response = pb.PeekResponse(columns=schema_to_proto(selected_schema))
    to_json = to_full_json if request.full else to_summary_json if request.summarize else to_readable_json

    def append_elements(frame: Frame) -> bool:
        """Returns whether the response is full."""
        response_bytes = response.ByteSize()
        for element in frame.decode_elements(producer.schema):
            response.elements.add().update({name: to_json(element[name]) for name in selected_schema})
            if (response_bytes := response_bytes + response.elements[-1].ByteSize()) > _MAX_RESPONSE_BYTES:
                return True
        return False

    deadline = math.inf
    async with aclosing(produce_frames(producer)) as frames:
        async for frame in frames:
            if frame.element_count:
                if await asyncio.wrap_future(pool.submit(append_elements, frame)):
                    break
                deadline = time.monotonic() + _NEXT_ELEMENT_TIMEOUT_SECONDS
            elif time.monotonic() > deadline:
                break
    return response


def _open_producer(dataset_manager: DatasetManager, request: pb.PeekRequest) -> tuple[FrameProducer, Schema]:
    """Returns the producer, and the schema of the requested columns."""
    record = dataset_manager.catalog.get_dataset(request.name)
    plan = dataset_manager.get_plan(record, get_version(record, request.version))
    if request.node:
        plan = plan.get_subplan(request.node)
    if request.HasField("global_batch_size"):
        plan, _ = apply_global_batch_size(plan, ShardOptions(), request.global_batch_size)
    selected_schema = select_columns(plan.output.schema, request.columns or plan.output.schema)
    position = make_start_position(plan, request.epoch, request.start)
    position.samples = fetch_external_states(plan, None)
    context = create_context(dataset_manager, record, position)
    position, recorder = dataset_manager.cursor_cache.find_start(record, plan, position)
    shard = ShardOptions(limit=min(request.limit, _MAX_LIMIT) if request.HasField("limit") else _DEFAULT_LIMIT)
    return FrameProducer(plan, context, position, shard, EncodingOptions(), recorder), selected_schema
