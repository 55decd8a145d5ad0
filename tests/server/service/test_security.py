"""TLS, client certificates and tokens, from both clients, the command and grpcurl."""

import json
import pickle
import subprocess
from contextlib import ExitStack
from itertools import islice
from types import SimpleNamespace

import grpc
import pytest

import feedline as fl
from feedline._transport.calls import SERVICE
from feedline_server.common.settings import Settings
from feedline_server.service.auth import TokenAuthenticator
from feedline_server.service.listeners import bind_address
from support.certificates import CertificateAuthority
from support.servers import Server, list_streams, require_program, wait_until
from support.transports import (
    CLIENT_OPTIONS,
    SERVER_FLAGS,
    ServiceProxy,
    get_bulk_port,
    get_transports,
    on_every_transport,
    requires_linux,
)
from support.values import get_column

READER_TOKEN, ADMIN_TOKEN, OTHER_TOKEN = "reader-" + "r" * 20, "admin-" + "a" * 20, "other-" + "o" * 20
METHODS = [
    *(f"/{SERVICE.full_name}/{method.name}" for method in SERVICE.methods),
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]
LARGE_DATASET = fl.range(2**40, 2**60).batch(10_000)


def write_lines(path, *lines):
    path.with_suffix(".new").write_text("".join(line + "\n" for line in lines))
    return path.with_suffix(".new").replace(path)


def issue_server_flags(ca):
    cert, key = ca.issue("server")
    return f"--tls-cert={cert}", f"--tls-key={key}"


def issue_client_options(ca, name="client", **options):
    return dict(zip(("tls_cert", "tls_key"), ca.issue(name, **options), strict=True), tls_ca=ca.file)


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """A server that requires both a client certificate and a token."""
    directory = tmp_path_factory.mktemp("secured")
    ca = CertificateAuthority(directory, "ours")
    server = Server(
        directory,
        *issue_server_flags(ca),
        f"--tls-client-ca={ca.file}",
        f"--token-file={write_lines(directory / 'readers', '# trainers', '', READER_TOKEN)}",
        f"--admin-token-file={write_lines(directory / 'admins', ADMIN_TOKEN)}",
        f"--listen=unix:{directory}/socket",
    )
    tls = issue_client_options(ca)
    with server.client(token=ADMIN_TOKEN, **tls) as client:
        client.create("ds", fl.range(5))
    yield SimpleNamespace(server=server, directory=directory, ca=ca, tls=tls)
    server.stop()
    assert not any(token in server.log.read_text() for token in (READER_TOKEN, ADMIN_TOKEN, OTHER_TOKEN))


def get_statuses(address, header=None, **options):
    """Returns the status of each method for an empty request."""
    connection = fl.Client(address, **options).connection
    codes = {}
    with connection.open_channel(connection.read_pem_files()) as channel:
        for method in METHODS:
            call = channel.unary_stream(method)(b"", timeout=20, metadata=[("authorization", header)] * bool(header))
            try:
                next(call)
                code, details = "OK", ""
            except grpc.RpcError as error:
                code, details = error.code().name, error.details()
            assert not any(token in details for token in (READER_TOKEN, ADMIN_TOKEN, OTHER_TOKEN))
            codes[method.rpartition("/")[2]] = code
    return codes


@pytest.mark.parametrize(
    "header",
    [
        None,
        "Bearer",
        f"Bearer {OTHER_TOKEN}",
        f"Bearer {ADMIN_TOKEN[:-1]}",
        f"Bearer {ADMIN_TOKEN}a",
        ADMIN_TOKEN,
        "Bearer # trainers",
    ],
)
def test_every_call_rejects_missing_or_wrong_token(secured, header):
    for address in (secured.server.address, f"unix:{secured.directory}/socket"):
        assert set(get_statuses(address, header, **secured.tls).values()) == {"UNAUTHENTICATED"}


@pytest.mark.parametrize("certificate", ["no TLS", "none", "other CA", "expired"])
def test_every_call_rejects_missing_or_wrong_certificate(secured, certificate):
    trust = {"tls_ca": secured.ca.file}
    options = {
        "no TLS": {},
        "none": trust,
        "other CA": issue_client_options(CertificateAuthority(secured.directory, "other"), "untrusted") | trust,
        "expired": issue_client_options(secured.ca, "old", days=-1),
    }[certificate]
    assert set(get_statuses(secured.server.address, f"Bearer {ADMIN_TOKEN}", **options).values()) == {"UNAVAILABLE"}
    with pytest.raises(fl.UnavailableError, match="certificate"):
        secured.server.client(token=ADMIN_TOKEN, connect_timeout=0.1, **options).list()


def test_only_admin_creates_and_deletes(secured):
    admin_methods = {"CreateDataset", "RepinDataset", "DeleteDataset", "DeleteSnapshots", "ReloadPlugins"}
    for token, denied in ((READER_TOKEN, admin_methods), (ADMIN_TOKEN, set())):
        codes = get_statuses(secured.server.address, f"bearer {token}", **secured.tls)
        assert {method for method, code in codes.items() if code == "PERMISSION_DENIED"} == denied
        assert not {"UNAUTHENTICATED", "UNAVAILABLE"} & set(codes.values())


@on_every_transport
def test_read_only_token_reads_and_commits(secured, transport):
    options = secured.tls | CLIENT_OPTIONS[transport]
    with secured.server.client(token_file=secured.directory / "readers", **options) as client:
        stream = client.stream("ds", consumer="job", start=0)
        assert get_column(islice(stream, 2)) == [0, 1]
        stream.commit()
        assert get_column(client.stream("ds", consumer="job")) == [2, 3, 4]
        with pytest.raises(fl.PermissionDeniedError, match="--admin-token-file"):
            client.delete("ds")
    with pytest.raises(fl.UnauthenticatedError, match="token_file="):
        secured.server.client(**options).stream("ds")


async def test_async_client_accepts_credentials(secured):
    async with fl.AsyncClient(secured.server.address, token=READER_TOKEN, **secured.tls) as client:
        assert (await client.describe("ds")).cardinality == 5
        assert get_column([element async for element in client.stream("ds")]) == [0, 1, 2, 3, 4]
    async with fl.AsyncClient(secured.server.address, token=OTHER_TOKEN, **secured.tls) as client:
        with pytest.raises(fl.UnauthenticatedError, match="not one of the server's"):
            await anext(client.stream("ds"))


def test_client_verifies_server_certificate(secured):
    options = {"token": READER_TOKEN, "connect_timeout": 0.1, **secured.tls}
    with secured.server.client(**options | {"tls_server_name": "feedline.test", "connect_timeout": 20}) as client:
        assert client.list()
    for wrong_option in (
        {"tls_server_name": "other.test"},
        {"tls_ca": CertificateAuthority(secured.directory, "other").file},
    ):
        with pytest.raises(fl.UnavailableError):
            secured.server.client(**options | wrong_option).list()


def test_cli_accepts_credentials(secured):
    flags = [f"--{name.replace('_', '-')}={file}" for name, file in secured.tls.items()]
    result = secured.server.run_cli("ls", "--json", *flags, "--token-file", secured.directory / "readers")
    assert [info["name"] for info in json.loads(result.stdout)] == ["ds"]
    assert (
        "PERMISSION_DENIED"
        in secured.server.run_cli("snapshots", "rm", "ds", "job", *flags, "--token", READER_TOKEN).stderr
    )


def test_grpcurl_requires_credentials(secured):
    tls = ["-cacert", secured.tls["tls_ca"], "-cert", secured.tls["tls_cert"], "-key", secured.tls["tls_key"]]

    def run_grpcurl(*flags):
        command = [
            require_program("grpcurl"),
            *tls,
            *flags,
            secured.server.address,
            f"{SERVICE.full_name}/ListDatasets",
        ]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert json.loads(run_grpcurl("-H", f"authorization: Bearer {READER_TOKEN}").stdout)["datasets"][0]["name"] == "ds"
    assert "the server needs a token" in run_grpcurl().stderr


@on_every_transport
def test_tokens_rotate_under_open_streams(start_server, tmp_path, transport):
    token_flag = f"--admin-token-file={write_lines(tmp_path / 'tokens', ADMIN_TOKEN)}"
    server = start_server(token_flag, "--block-bytes=256KiB", *SERVER_FLAGS[transport])
    with (
        server.client(token_file=write_lines(tmp_path / "client-token", ADMIN_TOKEN), insecure=True) as renewed,
        server.client(token=ADMIN_TOKEN, insecure=True) as stale,
    ):
        renewed.create("ds", LARGE_DATASET)
        renewed_stream, stale_stream = renewed.stream("ds"), stale.stream("ds")
        assert get_transports(renewed) == [transport] * 2
        initial_ids = {status.id for status in list_streams(renewed)}
        write_lines(tmp_path / "client-token", OTHER_TOKEN)
        write_lines(tmp_path / "tokens", OTHER_TOKEN)
        with pytest.raises(fl.UnauthenticatedError):
            stale.list()
        with pytest.raises(fl.UnauthenticatedError):
            wait_until(lambda: not list(islice(stale_stream, 20)), 120)
        first_values = []

        def read_and_check_reconnect():
            first_values.extend(batch["value"][0] for batch in islice(renewed_stream, 20))
            return {status.id for status in list_streams(renewed)} - initial_ids

        wait_until(read_and_check_reconnect, 120)
        read_and_check_reconnect()
        assert first_values == list(range(2**40, 2**40 + 10_000 * len(first_values), 10_000))

        write_lines(tmp_path / "tokens", f"{OTHER_TOKEN} {ADMIN_TOKEN}")
        with pytest.raises(fl.UnauthenticatedError):
            renewed.list()
    assert "line 1 of" in server.log.read_text()
    assert OTHER_TOKEN not in server.log.read_text()


@requires_linux
@on_every_transport
def test_certificates_rotate_at_both_ends_under_open_stream(start_server, tmp_path, transport):
    old = CertificateAuthority(tmp_path, "ours")
    server = start_server(*issue_server_flags(old), f"--tls-client-ca={old.file}", "--block-bytes=256KiB")
    (old_ca_file := tmp_path / "earlier").write_bytes(old.file.read_bytes())
    stale_options = issue_client_options(old, "left") | {"connect_timeout": 0.2}
    proxy = ServiceProxy(server.address, get_bulk_port(server))
    options = issue_client_options(old) | CLIENT_OPTIONS[transport] | {"tls_server_name": "feedline.test"}
    with fl.Client(proxy.address, reconnect_timeout=60, **options) as client:
        client.create("ds", LARGE_DATASET)
        stream = client.stream("ds")

        (tmp_path / "server.key").write_text("incomplete")
        with server.client(**issue_client_options(old)) as new_client:
            assert new_client.list()
        assert "stay in use" in server.log.read_text()

        new = CertificateAuthority(tmp_path, "ours")
        new.issue("server"), new.issue("client")
        proxy.drop()
        assert [batch["value"][0] for batch in islice(stream, 1000)] == list(range(2**40, 2**40 + 10_000_000, 10_000))
        assert get_transports(client) == [transport]
    proxy.close()
    for options in (stale_options, stale_options | {"tls_ca": old_ca_file}):
        with pytest.raises(fl.UnavailableError):
            server.client(**options).list()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "without authentication"),
        ({"token_file": "tokens"}, "without authentication"),
        ({"tls_cert": "server.crt", "tls_key": "server.key"}, "without authentication"),
        ({"tls_client_ca": "ours.ca"}, "both --tls-cert and --tls-key"),
        ({"tls_cert": "server.crt", "tls_key": "client.key"}, "its own key"),
        ({"tls_cert": "server.crt", "tls_key": "server.key", "tls_client_ca": "tokens"}, "PEM"),
        ({"token_file": "absent"}, "--token-file: cannot read absent"),
        ({"admin_token_file": "short"}, "line 1 of short"),
    ],
)
def test_incomplete_security_settings_are_rejected(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    ca = CertificateAuthority(tmp_path, "ours")
    ca.issue("server"), ca.issue("client")
    write_lines(tmp_path / "tokens", READER_TOKEN), write_lines(tmp_path / "short", "hunter2")
    settings = Settings(**options)
    with pytest.raises(fl.InvalidArgumentError, match=message) as caught:  # noqa: PT012
        TokenAuthenticator(settings)
        bind_address(None, "0.0.0.0:0", settings, ExitStack())  # Without a gRPC server, nothing can be bound.
    assert "hunter2" not in str(caught.value)


def test_client_does_not_expose_its_token():
    """Constructing a client opens no connection."""
    with pytest.raises(fl.InvalidArgumentError, match="unencrypted"):
        fl.Client("feedline.test:7311", token=READER_TOKEN)
    with pytest.raises(fl.InvalidArgumentError, match="token= is no token"):
        fl.Client(token=f"{READER_TOKEN}\nx-header: 1")
    for options in ({"tls": True}, {"insecure": True}):
        connection = fl.Client("feedline.test:7311", token=READER_TOKEN, **options).connection
        assert READER_TOKEN not in repr(connection)
        assert pickle.loads(pickle.dumps(connection)) == connection
