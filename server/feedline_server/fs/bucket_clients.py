"""The clients for one bucket. The providers' own libraries find the credentials, the endpoint and the region."""

# mypy: disable-error-code="import-untyped"

import os
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

import boto3
import botocore.loaders
import botocore.session
import google.auth
import obstore.store
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError, ConnectionError, HTTPClientError, NoCredentialsError
from google.auth.credentials import with_scopes_if_required
from obstore.auth.boto3 import Boto3CredentialProvider
from obstore.auth.google import GoogleCredentialProvider

#: botocore may return credentials that expire in 10 minutes, so obstore must ask again sooner than that.
_AWS_CREDENTIAL_TTL = timedelta(minutes=9)
_BOTOCORE_CONFIG = Config(connect_timeout=5, read_timeout=30, retries={"mode": "standard", "total_max_attempts": 3})
#: Shared by all sessions, because parsing the S3 service model takes 0.2 s.
_MODEL_LOADER = botocore.loaders.create_loader()
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
#: Credentials in these variables are read by obstore itself, and not by google-auth.
_OBSTORE_GOOGLE_VARIABLES = (
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
)


class BucketClients(NamedTuple):
    object_store: obstore.store.ObjectStore
    #: Returns a botocore client for listings that obstore cannot make. None if the service has no S3 listing API.
    get_s3_client: Callable[[], Any] | None = None
    #: Whether the service failed to answer the request for the bucket's region, so that the default is in use.
    is_region_assumed: bool = False


def create_clients(url: str, retry_config: Any) -> BucketClients:
    scheme, _, bucket_name = url.partition("://")
    if scheme == "s3":
        return _create_aws_clients(bucket_name, retry_config)
    if scheme == "gs" and not any(map(os.environ.get, _OBSTORE_GOOGLE_VARIABLES)):
        return _create_google_clients(bucket_name, retry_config)
    return BucketClients(obstore.store.from_url(url, retry_config=retry_config))


def _create_session() -> boto3.Session:
    botocore_session = botocore.session.get_session()
    botocore_session.register_component("data_loader", _MODEL_LOADER)
    return boto3.Session(botocore_session=botocore_session, region_name=os.environ.get("AWS_REGION") or None)


def _create_aws_clients(bucket_name: str, retry_config: Any) -> BucketClients:
    session = _create_session()
    options: dict[str, Any] = {"retry_config": retry_config}
    config = _BOTOCORE_CONFIG
    if _is_enabled("AWS_SKIP_SIGNATURE"):
        config = config.merge(Config(signature_version=UNSIGNED))
    elif session.get_credentials() is None:
        raise NoCredentialsError
    else:
        options["credential_provider"] = Boto3CredentialProvider(session, ttl=_AWS_CREDENTIAL_TTL)

    s3_client = session.client("s3", endpoint_url=os.environ.get("AWS_ENDPOINT") or None, config=config)
    default_client = session.client("s3", config=config.merge(Config(ignore_configured_endpoint_urls=True)))
    if s3_client.meta.endpoint_url != default_client.meta.endpoint_url:
        options["endpoint"] = s3_client.meta.endpoint_url
        if _is_enabled("AWS_VIRTUAL_HOSTED_STYLE_REQUEST"):  # The endpoint is then that of one bucket.
            return BucketClients(obstore.store.S3Store(bucket_name, **options))
    region = _fetch_region(s3_client, bucket_name)
    object_store = obstore.store.S3Store(bucket_name, region=region or s3_client.meta.region_name, **options)
    return BucketClients(object_store, lambda: s3_client, is_region_assumed=region is None)


def _fetch_region(s3_client: Any, bucket_name: str) -> str | None:
    """Returns None if S3 does not respond. It sends the region also to a caller that may not list the bucket."""
    with suppress(ConnectionError, HTTPClientError):
        try:
            metadata = s3_client.head_bucket(Bucket=bucket_name)["ResponseMetadata"]
        except ClientError as error:
            metadata = error.response["ResponseMetadata"]
        if metadata["HTTPStatusCode"] < 500:
            return str(metadata["HTTPHeaders"].get("x-amz-bucket-region") or s3_client.meta.region_name)
    return None


def _create_google_clients(bucket_name: str, retry_config: Any) -> BucketClients:
    provider = None
    if not _is_enabled("GOOGLE_SKIP_SIGNATURE"):
        # Given scopes, `default` would also make a request to look up the project, which is not needed.
        provider = GoogleCredentialProvider(with_scopes_if_required(google.auth.default()[0], _GOOGLE_SCOPES))

    def add_bearer_token(request: Any, **_: Any) -> None:
        if provider:
            token = provider.credentials.token if provider.credentials.valid else provider()["token"]
            request.headers["Authorization"] = f"Bearer {token}"

    @cache
    def get_s3_client() -> Any:
        """For listings, the XML API of Google Cloud Storage is that of S3."""
        endpoint = os.environ.get("GOOGLE_BASE_URL") or "https://storage.googleapis.com"
        config = _BOTOCORE_CONFIG.merge(Config(signature_version=UNSIGNED))
        s3_client = _create_session().client("s3", endpoint_url=endpoint, config=config)
        s3_client.meta.events.register("before-send.s3", add_bearer_token)
        return s3_client

    object_store = obstore.store.GCSStore(bucket_name, retry_config=retry_config, credential_provider=provider)
    return BucketClients(object_store, get_s3_client)


def _is_enabled(variable: str) -> bool:
    """Parses a boolean environment variable as obstore does."""
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")
