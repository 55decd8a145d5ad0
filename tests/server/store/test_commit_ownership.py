"""A consumer's commits belong to the token or client certificate that made them."""

import hashlib
import shutil
import uuid
from types import SimpleNamespace

import pytest

import feedline as fl
from feedline._transport import calls
from support.certificates import CertificateAuthority
from support.servers import ROOT, Server

ALICE, BOB, NEW, ADMIN = (name.ljust(24, "x") for name in ("alice", "bob", "new", "admin"))
DATASET = fl.range(100).batch(10)
DENIAL = "consumer 'job' belongs to another token"


def write_lines(path, *lines):
    path.with_suffix(".new").write_text("".join(f"{line}\n" for line in lines))
    return path.with_suffix(".new").replace(path)


def get_token_flags(directory):
    return (
        f"--token-file={write_lines(directory / 'readers', ALICE, BOB)}",
        f"--admin-token-file={write_lines(directory / 'admins', ADMIN)}",
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("owned")
    server = Server(directory, *get_token_flags(directory), "--log-level=info")
    yield server
    server.stop()


@pytest.fixture
def clients(server):
    write_lines(server.directory / "readers", ALICE, BOB)
    tokens = {"alice": ALICE, "bob": BOB, "new": NEW, "admin": ADMIN}
    clients = {name: server.client(token=token) for name, token in tokens.items()}
    clients["admin"].create("ds", DATASET)
    yield SimpleNamespace(**clients)
    clients["admin"].delete("ds", force=True)
    for client in clients.values():
        client.close()


def step_and_commit(stream, label=None):
    next(stream)
    return stream.commit(label).row


def open_job(client, **options):
    return client.stream("ds", consumer="job", **options)


def list_commits(client):
    return [(snapshot.label, snapshot.row) for snapshot in client.snapshots("ds", "job")]


@pytest.mark.parametrize("owner", ["alice", "admin"])
def test_another_token_neither_overwrites_a_label_nor_fences_the_job(clients, owner):
    stream = open_job(getattr(clients, owner))
    step_and_commit(stream, "best")
    other = open_job(clients.bob)
    assert next(other)["value"][0] == 10
    with pytest.raises(fl.PermissionDeniedError, match=DENIAL):
        other.commit("best")
    with pytest.raises(fl.PermissionDeniedError, match=DENIAL):
        clients.bob.import_snapshot("ds", "job", other.state_dict(), "best")
    with pytest.raises(fl.PermissionDeniedError, match=DENIAL):
        open_job(clients.bob, rank=1, world_size=2)
    step_and_commit(stream)
    assert list_commits(clients.bob) == [("best", 10), (None, 20)]
    assert step_and_commit(clients.bob.stream("ds", consumer="fork", state=other.state_dict())) == 30


def test_admin_commits_for_the_owner_and_releases_the_name(clients):
    step_and_commit(open_job(clients.alice))
    clients.admin.import_snapshot("ds", "job", clients.admin.stream("ds", start=5).state_dict())
    assert step_and_commit(open_job(clients.alice)) == 60
    with pytest.raises(fl.PermissionDeniedError, match=DENIAL):
        open_job(clients.bob).commit()
    clients.admin.delete_snapshots("ds", "job")
    assert step_and_commit(open_job(clients.bob)) == 10
    with pytest.raises(fl.PermissionDeniedError, match=DENIAL):
        open_job(clients.alice).commit()


@pytest.mark.parametrize("has_committed", [True, False])
def test_running_job_keeps_its_commits_through_a_rotation(server, clients, tmp_path, has_committed):
    step_and_commit(open_job(clients.alice))
    with server.client(token_file=write_lines(tmp_path / "token", ALICE)) as client:
        stream = open_job(client)
        if has_committed:
            stream.commit()
        write_lines(server.directory / "readers", ALICE, BOB, NEW)
        write_lines(tmp_path / "token", NEW)
        assert step_and_commit(stream) == 20
    assert step_and_commit(open_job(clients.new)) == 30
    with pytest.raises(fl.PermissionDeniedError, match=DENIAL):
        open_job(clients.alice).commit()


def test_restarted_job_commits_with_the_token_that_replaces_its_own(server, clients):
    step_and_commit(open_job(clients.alice))
    write_lines(server.directory / "readers", BOB, NEW)
    with pytest.raises(fl.PermissionDeniedError, match="# replaces OLD_TOKEN"):
        open_job(clients.new).commit()
    write_lines(server.directory / "readers", f"# replaces {ALICE}", "# a comment", NEW, BOB)
    with pytest.raises(fl.PermissionDeniedError, match=DENIAL):
        open_job(clients.bob).commit()
    with pytest.raises(fl.UnauthenticatedError):
        open_job(clients.alice)
    assert step_and_commit(open_job(clients.new)) == 20


def test_sole_token_inherits_from_the_previous_sole_token(server, clients):
    write_lines(server.directory / "readers", ALICE)
    step_and_commit(open_job(clients.alice))
    write_lines(server.directory / "readers", NEW)
    assert step_and_commit(open_job(clients.new)) == 20


def test_revoking_a_token_transfers_no_commits(server, clients):
    step_and_commit(open_job(clients.alice))
    write_lines(server.directory / "readers", BOB)
    with pytest.raises(fl.PermissionDeniedError, match=DENIAL):
        open_job(clients.bob).commit()


def test_fencing_token_that_would_exhaust_the_counter_is_rejected(clients):
    state = clients.alice.stream("ds").state_dict()
    with pytest.raises(fl.InvalidArgumentError, match="never issued"):
        clients.alice.call(calls.commit_snapshot("ds", "job", state, None, 2**64 - 1))


def test_neither_the_store_nor_the_log_holds_a_token_or_its_plain_digest(server, clients):
    step_and_commit(open_job(clients.alice), label := uuid.uuid4().hex)
    contents = b"".join(path.read_bytes() for path in server.store.rglob("*") if path.is_file())
    assert label.encode() in contents
    digest = hashlib.sha256(ALICE.encode())
    for trace in (ALICE.encode(), digest.digest(), digest.hexdigest().encode()):
        assert trace not in contents + server.log.read_bytes()


def test_first_token_to_commit_owns_a_consumer_of_format_1(start_server, tmp_path):
    (tmp_path / ".store").mkdir()
    shutil.copy(ROOT / "tests/fixtures/format1/feedline.db", tmp_path / ".store")
    server = start_server(*get_token_flags(tmp_path))
    with server.client(token=ALICE) as alice, server.client(token=BOB) as bob:
        name = alice.list()[0].name
        state = alice.export_snapshot(name, "job", "middle")
        assert alice.import_snapshot(name, "job", state).row == state["row"]
        with pytest.raises(fl.PermissionDeniedError, match=DENIAL):
            bob.import_snapshot(name, "job", state)


def test_without_tokens_commits_belong_to_the_certificates_subject(start_server, tmp_path):
    authority = CertificateAuthority(tmp_path, "ours")
    certificate, key = authority.issue("server")
    server = start_server(f"--tls-cert={certificate}", f"--tls-key={key}", f"--tls-client-ca={authority.file}")

    def connect_with_new_certificate(subject):
        certificate, key = authority.issue(subject)
        return server.client(tls_ca=authority.file, tls_cert=certificate, tls_key=key)

    with connect_with_new_certificate("alice") as client:
        client.create("ds", DATASET)
        step_and_commit(open_job(client))
    with connect_with_new_certificate("bob") as client, pytest.raises(fl.PermissionDeniedError, match=DENIAL):
        open_job(client).commit()
    with connect_with_new_certificate("alice") as client:
        assert step_and_commit(open_job(client)) == 20
