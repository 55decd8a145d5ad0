"""Google's Bigtable emulator, and a fake for the responses that it never sends."""

import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from google.cloud.bigtable_admin_v2.types import CreateTableRequest
from google.cloud.bigtable_v2.types import (
    MutateRowsRequest,
    ReadRowsRequest,
    ReadRowsResponse,
    SampleRowKeysRequest,
    SampleRowKeysResponse,
)

from support.servers import require

INSTANCE = "projects/p/instances/i"


def _find_emulator():
    gcloud = shutil.which("gcloud")
    in_sdk = gcloud and Path(gcloud).resolve().parents[1] / "platform/bigtable-emulator"
    return require(
        "the Bigtable emulator", shutil.which("cbtemulator") or shutil.which("cbtemulator", path=in_sdk or "")
    )


class Emulator:
    def __init__(self):
        self.process = subprocess.Popen([_find_emulator(), "-host=127.0.0.1", "-port=0"], stdout=subprocess.PIPE)
        self.address = self.process.stdout.readline().split()[-1].decode()
        self.channel = grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])

    def create_table(self, keys=()):
        """A new table with the families `f` and `g`, and the cell `f:q` in each of these rows."""
        name = uuid.uuid4().hex
        request = CreateTableRequest(parent=INSTANCE, table_id=name, table={"column_families": {"f": {}, "g": {}}})
        create = "/google.bigtable.admin.v2.BigtableTableAdmin/CreateTable"
        self.channel.unary_unary(create, CreateTableRequest.serialize)(request)
        self.write(f"{INSTANCE}/tables/{name}", {key: {"f:q": b"value"} for key in keys})
        return f"{INSTANCE}/tables/{name}"

    def write(self, table, rows, micros=1000):
        """`rows` has values by "family:qualifier" for each row key."""

        def set_cell(column, value):
            family, qualifier = (column if isinstance(column, bytes) else column.encode()).split(b":", 1)
            cell = {"family_name": family.decode(), "column_qualifier": qualifier, "value": value}
            return {"set_cell": {**cell, "timestamp_micros": micros}}

        self.mutate(table, {key: [set_cell(*cell) for cell in cells.items()] for key, cells in rows.items()})

    def delete(self, table, keys):
        self.mutate(table, {key: [{"delete_from_row": {}}] for key in keys})

    def mutate(self, table, mutations):
        """`mutations` has a list of Mutation dicts for each row key."""
        if mutations:
            entries = [{"row_key": key, "mutations": row_mutations} for key, row_mutations in mutations.items()]
            call = self.channel.unary_stream(
                "/google.bigtable.v2.Bigtable/MutateRows", MutateRowsRequest.pb().SerializeToString
            )
            list(call(MutateRowsRequest.pb()(table_name=table, entries=entries)))

    def stop(self):
        self.channel.close()
        self.process.kill()
        self.process.communicate()


class FakeBigtable:
    """Answers SampleRowKeys from `replies[table]`: one list a call (the last repeats), of samples and status codes.

    It passes ReadRows on to an emulator. Each function in `reads[table]` turns the messages of one such answer into
    the messages and status codes to send.
    """

    def __init__(self):
        self.replies, self.reads, self.requests, self.headers, self._emulators = {}, {}, [], [], {}
        handlers = {
            "SampleRowKeys": grpc.unary_stream_rpc_method_handler(
                self._sample_row_keys, SampleRowKeysRequest.deserialize, SampleRowKeysResponse.serialize
            ),
            "ReadRows": grpc.unary_stream_rpc_method_handler(self._read_rows, ReadRowsRequest.deserialize),
        }
        service = grpc.method_handlers_generic_handler("google.bigtable.v2.Bigtable", handlers)
        self.server = grpc.server(ThreadPoolExecutor(8), [service])
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def create_table(self, *replies):
        name = f"{INSTANCE}/tables/t{len(self.replies)}"
        self.replies[name] = list(replies)
        return name

    def proxy_table(self, emulator, table, samples=(), reads=()):
        """Forwards reads of `table` to the emulator, and returns `samples`, 1 GiB apart, as its sampled keys."""
        self.replies[table] = [[(key, (index + 1) << 30) for index, key in enumerate(samples)]]
        self.reads[table], self._emulators[table] = list(reads), emulator
        return table

    def get_requests(self, table, request_type=ReadRowsRequest):
        return [
            request for request in self.requests if request.table_name == table and isinstance(request, request_type)
        ]

    def _sample_row_keys(self, request, context):
        self._record_request(request, context)
        replies = self.replies[request.table_name]
        for reply in replies.pop(0) if len(replies) > 1 else replies[0]:
            if isinstance(reply, grpc.StatusCode):
                context.abort(reply, "injected failure")
            yield SampleRowKeysResponse(row_key=reply[0], offset_bytes=reply[1])

    def _read_rows(self, request, context):
        self._record_request(request, context)
        channel, reads = self._emulators[request.table_name].channel, self.reads[request.table_name]
        call = channel.unary_stream("/google.bigtable.v2.Bigtable/ReadRows", ReadRowsRequest.serialize)
        for reply in (reads.pop(0) if reads else list)([*call(request)]):
            if isinstance(reply, grpc.StatusCode):
                context.abort(reply, "injected failure")
            yield reply if isinstance(reply, bytes) else ReadRowsResponse.pb()(**reply).SerializeToString()

    def _record_request(self, request, context):
        self.requests.append(request)
        self.headers.append(dict(context.invocation_metadata()))

    def stop(self):
        self.server.stop(0).wait()


def make_row_keys(count):
    return [b"k%05d" % index for index in range(count)]


def _use_endpoint(service, monkeypatch):
    from feedline_server.bigtable import client

    monkeypatch.setenv("BIGTABLE_EMULATOR_HOST", service.address)
    monkeypatch.setattr(client, "BACKOFF_SECONDS", [0.001] * len(client.BACKOFF_SECONDS))
    return service


@pytest.fixture
def real(emulator, monkeypatch):
    """The emulator, with this process and the servers that it starts pointed at it."""
    return _use_endpoint(emulator, monkeypatch)


@pytest.fixture
def fake(fake_bigtable, monkeypatch):
    """As `real`, for the fake."""
    return _use_endpoint(fake_bigtable, monkeypatch)
