"""Restricted roles, unusual keys, credentials and regions, against fakes on loopback."""

import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs

import numpy as np
import pytest

import feedline as fl
from feedline_server.common.settings import Settings
from feedline_server.fs.data_roots import DataRoots
from feedline_server.fs.directory_tree import BucketTree
from feedline_server.store.bucket import BucketStore
from support.in_process import InProcessServer
from support.s3 import quick_retries  # noqa: F401
from support.values import get_column

pytestmark = pytest.mark.usefixtures("quick_retries")


def put_values(s3, directory_url, values_by_name):
    for name, value in values_by_name.items():
        np.save(buffer := io.BytesIO(), np.array([value]))
        s3.put(f"{directory_url}/{name}", buffer.getvalue(), public=True)


@pytest.fixture
def read_values(tmp_path):
    return lambda paths, *roots: get_column(InProcessServer(tmp_path, data_root=roots).read(fl.read_npy(paths)))


def limit_role_to_prefix(s3, prefix, denied_keys=()):
    """Allows GetObject on `prefix/*`, and ListBucket on the condition that s3:prefix is like `prefix/*`."""

    def check_policy(request):
        bucket_name, _, key = request.path[1:].partition("/")
        if key:
            is_allowed = (
                key.startswith(prefix + "/") and key not in denied_keys and s3.exists(f"s3://{bucket_name}/{key}")
            )
        else:
            is_allowed = parse_qs(request.query).get("prefix", [""])[0].startswith(prefix + "/")
        return None if is_allowed else (403, {})

    s3.intercept = check_policy


@pytest.mark.parametrize("root", ["", "/team"])
def test_role_limited_to_a_prefix_reads_directories_and_globs(s3, bucket, read_values, root):
    put_values(s3, f"{bucket}/team", {"a/0.npy": 0, "b/1.npy": 1})
    s3.put(f"{bucket}/team/a/empty/", b"")
    limit_role_to_prefix(s3, "team")
    for path, expected in {"": [0, 1], "/a": [0], "/b/1.npy": [1], "/*/1.npy": [1], "/a/*.npy": [0]}.items():
        assert read_values(f"{bucket}/team{path}", bucket + root) == expected
    with pytest.raises(fl.NotFoundError, match="no file matches"):
        read_values(f"{bucket}/team/absent.npy", bucket + root)


def test_role_limited_to_a_prefix_can_use_a_store(s3, bucket):
    limit_role_to_prefix(s3, "team")
    check_policy = s3.intercept
    s3.intercept = lambda request: None if request.method == "PUT" else check_policy(request)
    store = BucketStore(f"{bucket}/team")
    assert store.get("key") is None
    assert store.put("key", b"value", None)
    assert store.get("key").value == b"value"


def test_denied_object_is_not_reported_as_missing(s3, bucket, read_values):
    put_values(s3, bucket, {"team/a[1].npy": 0, "team/a1.npy": 1, "other/b.npy": 2})
    limit_role_to_prefix(s3, "team", denied_keys=["team/a[1].npy"])
    for path in ("team/a[1].npy", "other/b.npy", "other"):
        with pytest.raises(fl.PermissionDeniedError, match=re.escape(path)):
            read_values(path, bucket)


def test_role_without_list_permission_reads_named_objects(s3, bucket, read_values):
    put_values(s3, bucket, {"a.npy": 7})
    s3.intercept = lambda request: None if request.path.endswith("/a.npy") else (403, {})
    assert read_values("a.npy", bucket) == [7]
    with pytest.raises(fl.PermissionDeniedError, match=r"absent\.npy.*check that it exists"):
        read_values("absent.npy", bucket)


@pytest.mark.parametrize("key", ["data//x.npy", "data/./x.npy", "data/../x.npy", "data/x\n.npy", "data/x//y.npy"])
def test_unsupported_key_is_named_only_if_it_matches(s3, bucket, read_values, key):
    put_values(s3, bucket, {"data/a.npy": 0, "data/sub/a.npy": 1, "data/z.npy": 2, key: 3})
    assert read_values("data/[az].npy", bucket) == [0, 2]
    assert read_values("**/a.npy", bucket) == [0, 1]
    for path in ("data", "data/x*", "**/*.npy"):
        with pytest.raises(fl.InvalidArgumentError, match=re.escape(repr(f"{bucket}/{key}")) + ".*unsupported"):
            read_values(path, bucket)


def test_unsupported_keys_without_data_are_ignored(s3, bucket, read_values):
    put_values(s3, bucket, {"data/a.npy": 0, "data/b.npy": 1})
    s3.put(f"{bucket}/data//", b"")
    s3.put(f"{bucket}/data//_SUCCESS", b"done")
    assert read_values("data", bucket) == read_values("data/*", bucket) == [0, 1]


@pytest.mark.parametrize("path", [".", "*.npy"])
def test_key_with_a_leading_slash_is_not_merged_with_the_key_without_it(s3, bucket, read_values, path):
    put_values(s3, bucket, {"a.npy": 0, "/a.npy": 1})
    with pytest.raises(fl.InvalidArgumentError, match=re.escape(f"{bucket}//a.npy")):
        read_values(path, bucket)


@pytest.mark.parametrize("recursive", [False, True])
def test_directory_markers_are_directories(s3, bucket, recursive):
    for key, data in {"d/empty/": b"", "d/both": b"123", "d/both/": b"", "d/file": b""}.items():
        s3.put(f"{bucket}/{key}", data)
    tree = BucketTree(DataRoots([bucket], Settings()))
    assert {*tree.list_entries(f"{bucket}/d", recursive)} >= {("empty", True), ("both", False), ("file", False)}
    assert tree.get_sizes([f"{bucket}/d/both"]) == {f"{bucket}/d/both": 3}


def get_access_keys(s3):
    return {re.search(r"Credential=(\w+)/", request.authorization)[1] for request in s3.requests}


@pytest.fixture
def aws_config(s3, tmp_path, monkeypatch):
    """An AWS config file, and no credentials or endpoint in the environment."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", s3.endpoint)
    (tmp_path / "config").write_text(
        f"[default]\nendpoint_url = {s3.endpoint}\n"
        f"[profile training]\nendpoint_url = {s3.endpoint}\n"
        "aws_access_key_id = TRAINING\naws_secret_access_key = testing\n"
    )


@pytest.mark.usefixtures("aws_config")
def test_aws_profile_gives_the_credentials_and_the_endpoint(s3, bucket, read_values, monkeypatch):
    put_values(s3, bucket, {"data/a.npy": 7})
    monkeypatch.setenv("AWS_PROFILE", "training")
    assert read_values("data", bucket) == [7]
    assert get_access_keys(s3) == {"TRAINING"}


@pytest.mark.usefixtures("aws_config")
def test_missing_aws_credentials_are_reported(s3, bucket, read_values, monkeypatch):
    put_values(s3, bucket, {"data/a.npy": 7})
    with pytest.raises(fl.UnauthenticatedError, match="Unable to locate credentials"):
        read_values("data", bucket)
    monkeypatch.setenv("AWS_PROFILE", "trianing")
    with pytest.raises(fl.UnauthenticatedError, match="trianing"):
        read_values("data", bucket)
    assert s3.requests == []
    monkeypatch.delenv("AWS_PROFILE")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert read_values("data/a.npy", bucket) == [7]


def require_regions(s3, regions_by_bucket):
    def check_region(request):
        region = regions_by_bucket["s3://" + request.path.split("/")[1]]
        if request.is_region_lookup:
            return 403, {"x-amz-bucket-region": region}
        return None if f"/{region}/s3/" in request.authorization else (301, {"x-amz-bucket-region": region})

    s3.intercept = check_region


def test_each_bucket_is_read_in_its_own_region(s3, read_values):
    regions_by_bucket = {s3.bucket(): "eu-west-1", s3.bucket(): "ap-south-1"}
    for value, bucket in enumerate(regions_by_bucket):
        put_values(s3, bucket, {"a.npy": value})
    require_regions(s3, regions_by_bucket)
    assert sorted(read_values([*regions_by_bucket], *regions_by_bucket)) == [0, 1]


def test_region_is_looked_up_again_after_an_outage(s3, bucket):
    put_values(s3, bucket, {"a.npy": 0})
    client, key = DataRoots([bucket], Settings()).locate_object(f"{bucket}/a.npy")
    s3.intercept = lambda request: (501, {})
    with pytest.raises(fl.UnavailableError):
        client.head_object(key)
    require_regions(s3, {bucket: "eu-west-1"})
    assert client.head_object(key)["path"] == "a.npy"


@pytest.fixture
def token_service_url():
    """A Security Token Service that exchanges a subject token T for the access token `exchanged-T`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200 if form.get("scope") else 400)
            self.end_headers()
            token = {"access_token": f"exchanged-{form['subject_token'][0]}", "expires_in": 3600}
            self.wfile.write(json.dumps(token).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/token"
        server.shutdown()


def test_google_external_account_token_is_exchanged(s3, bucket, read_values, tmp_path, monkeypatch, token_service_url):
    (tmp_path / "token").write_text("subject")
    credentials = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/pool/providers/test",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": token_service_url,
        "credential_source": {"file": str(tmp_path / "token")},
    }
    (tmp_path / "credentials.json").write_text(json.dumps(credentials))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
    monkeypatch.setenv("GOOGLE_BASE_URL", s3.endpoint)
    monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
    put_values(s3, bucket, {"data/a.npy": 7, "data//_SUCCESS": 0})
    assert read_values("data", bucket.replace("s3:", "gs:")) == [7]
    assert {request.authorization for request in s3.requests} == {"Bearer exchanged-subject"}


def test_without_an_s3_listing_api_only_the_directory_of_an_unsupported_key_fails(s3, bucket, read_values, monkeypatch):
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "testing")
    monkeypatch.setenv("GOOGLE_BASE_URL", s3.endpoint)
    monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
    put_values(s3, bucket, {"part1/a.npy": 7, "logs//a.txt": 0})
    root = bucket.replace("s3:", "gs:")
    assert read_values("part*/*.npy", root) == [7]
    with pytest.raises(fl.InvalidArgumentError, match=r"unsupported key.*logs//"):
        read_values("logs", root)
