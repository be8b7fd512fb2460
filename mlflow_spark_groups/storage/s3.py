"""A folder in an S3 bucket, through boto3, with the settings of MLflow's own S3 repository."""

import io
import json
import os
import threading
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from mlflow_spark_groups.errors import import_extra
from mlflow_spark_groups.storage.backend import TRANSFERS, Fault, content_type, split_bucket

# The parts of a killed multipart upload are invisible and billed, so a shard should be one request.
_MULTIPART_FROM = 64 * 2**20
_BUCKET_ARGUMENTS = ("ExpectedBucketOwner", "RequestPayer")
_READ_ARGUMENTS = (*_BUCKET_ARGUMENTS, "SSECustomerAlgorithm", "SSECustomerKey", "SSECustomerKeyMD5")
_DIRECTORY_BUCKET_SUFFIXES = ("--x-s3", "--xa-s3")  # S3 Express One Zone: a bucket, and an access point

_lock = threading.Lock()  # boto3's clients are thread-safe, but making one is not


class _Connection(NamedTuple):
    endpoint: str | None
    region: str | None
    addressing_style: str | None
    signature_version: str
    ignore_tls: bool
    is_directory_bucket: bool


class S3Folder:
    def __init__(self, uri: str) -> None:
        self._bucket, self._root = split_bucket(uri)
        self._connection = _Connection(
            os.environ.get("MLFLOW_S3_ENDPOINT_URL") or None,
            None,
            os.environ.get("MLFLOW_BOTO_CLIENT_ADDRESSING_STYLE", "auto"),
            os.environ.get("MLFLOW_EXPERIMENTAL_S3_SIGNATURE_VERSION", "s3v4"),
            os.environ.get("MLFLOW_S3_IGNORE_TLS", "").lower() in ("true", "1"),
            self._bucket.endswith(_DIRECTORY_BUCKET_SUFFIXES),
        )
        self._owner = os.environ.get("MLFLOW_S3_EXPECTED_BUCKET_OWNER")
        self._extra = os.environ.get("MLFLOW_S3_UPLOAD_EXTRA_ARGS") or "{}"
        self._has_driver_settings = False

    def __getstate__(self) -> dict[str, Any]:
        """Add what boto3 takes from this machine's variables and profile, which an executor lacks."""
        if self._has_driver_settings:
            return self.__dict__
        session = import_extra("boto3", "s3").DEFAULT_SESSION
        from botocore.configprovider import ConfiguredEndpointProvider
        from botocore.session import Session

        named = session and session.profile_name in session.available_profiles
        config = Session(profile=session.profile_name if named else None)
        endpoint = ConfiguredEndpointProvider(config.full_config, config.get_scoped_config(), "s3").provide()
        connection = self._connection._replace(
            endpoint=self._connection.endpoint or endpoint,
            region=session.region_name if session else config.get_config_variable("region"),
        )
        return self.__dict__ | {"_connection": connection, "_has_driver_settings": True}

    @property
    def _client(self) -> Any:
        session = import_extra("boto3", "s3").DEFAULT_SESSION
        variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        with _lock:
            return _connect(self._connection, session, variables, os.getpid())

    def _arguments(self, *only: str) -> dict[str, str]:
        """The extra request arguments that the user configured: the named ones, or by default all."""
        given = ({"ExpectedBucketOwner": self._owner} if self._owner else {}) | json.loads(self._extra)
        return {name: value for name, value in given.items() if name in only or not only}

    def upload(self, name: str, source: bytes | Path) -> None:
        client = self._client
        from boto3.s3.transfer import TransferConfig

        arguments = ({"ContentType": kind} if (kind := content_type(name)) else {}) | self._arguments()
        config = TransferConfig(multipart_threshold=_MULTIPART_FROM)
        # Given a path, boto3 streams the parts instead of holding them in memory.
        target = {"Bucket": self._bucket, "Key": self._root + name, "ExtraArgs": arguments, "Config": config}
        if isinstance(source, Path):
            client.upload_file(str(source), **target)
        else:
            client.upload_fileobj(io.BytesIO(source), **target)

    def download(self, name: str, target: Path) -> None:
        arguments = self._arguments(*_READ_ARGUMENTS)
        self._client.download_file(self._bucket, self._root + name, str(target), ExtraArgs=arguments)

    def read(self, name: str, start: int, length: int | None) -> bytes:
        client = self._client
        arguments = self._arguments(*_READ_ARGUMENTS)
        if length is not None:
            arguments["Range"] = f"bytes={start}-{start + length - 1}"
        try:
            return client.get_object(Bucket=self._bucket, Key=self._root + name, **arguments)["Body"].read()
        except client.exceptions.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == 416:  # starts past the end
                return b""
            raise

    def entries(self, prefix: str, recursive: bool) -> Iterator[tuple[str, int | None]]:
        arguments = self._arguments(*_BUCKET_ARGUMENTS) | ({} if recursive else {"Delimiter": "/"})
        pages = self._client.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=self._bucket, Prefix=self._root + prefix, **arguments):
            for folder in page.get("CommonPrefixes", ()):
                yield folder["Prefix"][len(self._root) : -1], None
            for file in page.get("Contents", ()):
                if not file["Key"].endswith("/"):  # an empty object that marks a folder
                    yield file["Key"][len(self._root) :], file["Size"]

    def delete(self, name: str) -> None:
        arguments = self._arguments(*_BUCKET_ARGUMENTS)
        self._client.delete_object(Bucket=self._bucket, Key=self._root + name, **arguments)

    def diagnose(self, error: Exception) -> Fault:
        from boto3.exceptions import S3UploadFailedError
        from botocore import exceptions as boto
        from s3transfer.utils import S3_RETRYABLE_DOWNLOAD_ERRORS

        if isinstance(error, S3UploadFailedError) and isinstance(error.__context__, Exception):
            error = error.__context__
        if isinstance(error, boto.ClientError):
            code = error.response.get("Error", {}).get("Code")
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            if code == "NoSuchBucket":
                return Fault.NO_BUCKET
            if status in (401, 403) or code in ("ExpiredToken", "InvalidToken", "KMS.DisabledException"):
                return Fault.DENIED
            return {404: Fault.NO_FILE, 507: Fault.FULL}.get(status, Fault.OTHER)
        no_credentials = (
            boto.NoCredentialsError,
            boto.PartialCredentialsError,
            boto.CredentialRetrievalError,
            boto.ProfileNotFound,
            boto.SSOError,
            boto.TokenRetrievalError,
        )
        if isinstance(error, no_credentials):
            return Fault.DENIED
        if isinstance(error, boto.ConnectionError):
            return Fault.UNREACHABLE
        cut = isinstance(error, (*S3_RETRYABLE_DOWNLOAD_ERRORS, boto.FlexibleChecksumError))
        # A connection that closed before the answer began has been retried by boto3 already.
        return Fault.CUT if cut and not isinstance(error, boto.ConnectionClosedError) else Fault.OTHER


@lru_cache(maxsize=8)
def _connect(connection: _Connection, session: Any, variables: frozenset[tuple[str, str]], pid: int) -> Any:
    """One client per process. ``variables`` and ``pid`` only key the cache, so that a change makes a new one."""
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    signature = connection.signature_version
    config = Config(
        signature_version=UNSIGNED if signature.lower() == "unsigned" else signature,
        s3={"addressing_style": connection.addressing_style},
        retries={"mode": "standard", "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", 6))},
        request_checksum_calculation="when_required",  # some servers refuse a second checksum
        connect_timeout=10,
        max_pool_connections=4 * TRANSFERS,
    )
    if connection.is_directory_bucket:
        # These refuse Content-MD5 and check boto3's CRC instead. They also sign with a session's keys,
        # which boto3 asks for only when no signature version is chosen.
        config = config.merge(Config(signature_version=None, request_checksum_calculation="when_supported"))
    client = (session or boto3.Session()).client(
        "s3",
        endpoint_url=connection.endpoint,
        region_name=connection.region,
        verify=False if connection.ignore_tls else None,
        config=config,
    )
    if not connection.is_directory_bucket:
        for operation in ("PutObject", "UploadPart"):
            client.meta.events.register(f"before-call.s3.{operation}", _add_md5)
    return client


def _add_md5(params: dict[str, Any], **_: Any) -> None:
    """Have the server refuse altered bytes. Some, such as SeaweedFS, ignore the CRC that boto3 would send."""
    from botocore.utils import calculate_md5

    params["headers"]["Content-MD5"] = calculate_md5(params["body"])
