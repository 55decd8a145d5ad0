"""The whole path from spec to element, in this process and without a socket.

It connects the server's dataset manager and frame producer to the client's receiver and position tracker, so that
thousands of resumes take seconds.
"""

import asyncio
import itertools

from feedline._spec.files import to_pipeline
from feedline._stream.position_tracker import PositionTracker
from feedline._stream.receiver import Receiver, build_read_request
from feedline._transport import calls
from feedline._wire.info import DatasetInfo
from feedline._wire.state import position_to_state, state_to_position
from feedline.v1 import provenance_pb2
from feedline.v1 import service_pb2 as pb
from feedline.v1.migration_pb2 import MigrateStateRequest
from feedline_server.common.settings import Settings
from feedline_server.execution.rank_group import RankGroupRegistry
from feedline_server.fs.data_roots import DataRoots
from feedline_server.planner.builder import Plan
from feedline_server.plugins.loading import load_plugins
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.runtime.task_context import TaskGroup
from feedline_server.service.frame_pipeline import produce_frames
from feedline_server.store.factory import open_store
from feedline_server.streaming.dataset_manager import DatasetManager
from feedline_server.streaming.migration import migrate_state
from feedline_server.streaming.open_stream import open_stream
from feedline_server.streaming.provenance.get_progress import get_progress
from feedline_server.streaming.provenance.get_provenance import get_provenance
from feedline_server.wire.messages import encode_messages
from feedline_server.workers.factory import create_executors
from support.values import to_python

_LOOP = asyncio.new_event_loop()
_IDS = itertools.count()


class InProcessServer:
    def __init__(self, directory, **settings):
        """`directory` is the data root. Each instance has its own empty store."""
        defaults = {"data_root": [str(directory)], "allow_bigtable": ["*"], "plugin": ["support.functions"]}
        self.settings = Settings(**defaults | {"store": str(directory / f".store{next(_IDS)}")} | settings)
        self.store = open_store(self.settings.store)
        environment = RuntimeEnvironment(self.settings, load_plugins(self.settings.plugin), create_executors)
        self.dataset_manager = DatasetManager(environment, self.store)
        self.shared_scans = RankGroupRegistry()

    def create(self, name, dataset, replace=False):
        with TaskGroup(name).activate():
            return DatasetInfo.from_proto(self.dataset_manager.create(name, to_pipeline(dataset), replace))

    def describe(self, dataset):
        return self.create(f"ds{next(_IDS)}", dataset)

    def build_plan(self, spec, pins=None):
        """Plans a Dataset or Pipeline without storing it. With `pins`, it is planned as a stored dataset."""
        roots = DataRoots(self.settings.data_root, self.settings)
        return Plan(to_pipeline(spec), self.dataset_manager.environment, roots, pins)

    def validate(self, dataset):
        """As `describe`, without storing the dataset."""
        plan = self.build_plan(dataset)
        plan.check_alignment()
        return DatasetInfo.from_proto(plan.to_dataset_message())

    def migrate_state(self, name, state, version=None):
        request = MigrateStateRequest(name=name, position=state_to_position(state), version=version)
        with (task_group := TaskGroup(name)).activate():
            try:
                return position_to_state(migrate_state(self.dataset_manager, request)[0].position)
            finally:
                task_group.cancel()

    def stream(self, name, **options):
        return InProcessStream(self, build_read_request(name, options))

    def get_provenance(self, name, index, state=None, **options):
        call = calls.get_provenance(name, index, state, **options)
        return self._make_call(call, get_provenance, provenance_pb2.GetProvenanceRequest)

    def get_progress(self, name, state):
        return self._make_call(calls.get_progress(name, state), get_progress, provenance_pb2.GetProgressRequest)

    def _make_call(self, call, handle_request, request_type):
        request = request_type.FromString(call.request)
        with TaskGroup(request.name).activate():
            return call.parse(handle_request(self.dataset_manager, request).SerializeToString())

    def read_elements(self, dataset, **options):
        return list(self.stream(self.describe(dataset).name, **options))

    def read(self, dataset, **options):
        """Returns every element, as Python values."""
        return [to_python(element) for element in self.read_elements(dataset, **options)]


class InProcessStream(PositionTracker):
    def __init__(self, local, request):
        super().__init__(request)
        with (task_group := TaskGroup(request.name)).activate():
            header, producer = open_stream(local.dataset_manager, local.shared_scans, request)
        messages = _iterate_messages(header, producer, task_group)
        self._events = filter(None, map(Receiver(request).receive_message, messages))
        self._accept_event(next(self._events))

    def __iter__(self):
        return self

    def __next__(self):
        while (element := self._read_from_frame()) is None:
            if not self._needs_event():
                raise StopIteration
            self._accept_event(next(self._events))
        return element


def _iterate_messages(header, producer, task_group):
    yield pb.ReadResponse(opened=header).SerializeToString()
    frames = produce_frames(producer)
    while True:
        with task_group.activate():
            frame = _LOOP.run_until_complete(anext(frames, None))
        if frame is None:
            break
        yield from encode_messages(frame) if frame.element_count else ()
    yield pb.ReadResponse(end=producer.get_end()).SerializeToString()
