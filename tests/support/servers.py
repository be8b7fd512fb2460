"""Servers that tests start on loopback: plain context managers, and the fixtures made of them."""

import json
import os
import sys
import urllib.request
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests

from tests.support.processes import free_ports, listening, running
from tests.support.proxy import fault_proxy

__all__ = ["fault_proxy", "gcs_server", "make_gcs_bucket", "make_s3_bucket", "s3_server", "tracking_server"]


@contextmanager
def s3_server(folder):
    """The URL of an S3 server: SeaweedFS if TEST_SEAWEEDFS names its binary, else moto."""
    port, *others = free_ports(8)
    if weed := os.environ.get("TEST_SEAWEEDFS"):
        command = _seaweed_command(weed, Path(folder), port, others)
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with running(command, Path(folder, "s3.log"), lambda: listening(port), cwd=folder):
        yield f"http://127.0.0.1:{port}"


def _seaweed_command(weed, folder, port, others):
    keys = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    user = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    return [
        *(weed, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *(f"-s3.port={port}", f"-s3.config={folder / 'users.json'}", "-s3.port.iceberg=0"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=128", "-volume.max=2000"),
        *(f"-{name}={other}" for name, other in zip([*names, "s3.port.grpc"], others, strict=True)),
    ]


def make_s3_bucket(endpoint):
    import boto3

    name = f"bucket-{uuid.uuid4().hex[:12]}"
    boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1").create_bucket(Bucket=name)
    return name


@contextmanager
def gcs_server(folder):
    """The URL of a gcp-storage-emulator."""
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "-H", "127.0.0.1", "--port", port, "-M"]
    with running(command, Path(folder, "gcs.log"), lambda: listening(port), cwd=folder):
        yield f"http://127.0.0.1:{port}"


def make_gcs_bucket(endpoint):
    name = f"bucket-{uuid.uuid4().hex[:12]}"
    body = json.dumps({"name": name}).encode()
    headers = {"Content-Type": "application/json"}
    urllib.request.urlopen(
        urllib.request.Request(f"{endpoint}/storage/v1/b?project=tests", body, headers)
    ).close()
    return name


@contextmanager
def tracking_server(folder, destination=None, env=None, arguments=()):
    """The URL of an ``mlflow server`` that proxies artifacts to ``destination``, or else to a folder."""
    (port,) = free_ports(1)
    command = [
        *(sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1),
        *("--backend-store-uri", f"sqlite:///{folder}/mlflow.db"),
        *("--artifacts-destination", destination or Path(folder, "artifacts")),
        *arguments,
    ]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | (env or {})
    with running(command, Path(folder, "mlflow.log"), lambda: listening(port), cwd=folder, env=env):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def auth_server(folder, password):
    """The URL of a tracking server with logins. ``admin`` has this password, and other users may EDIT."""
    settings = f"""[mlflow]
default_permission = EDIT
database_uri = sqlite:///{folder}/auth.db
auth_cache_ttl_seconds = 600
admin_username = admin
admin_password = {password}
"""
    Path(folder, "auth.ini").write_text(settings)
    env = {
        "MLFLOW_AUTH_CONFIG_PATH": f"{folder}/auth.ini",
        "MLFLOW_FLASK_SERVER_SECRET_KEY": uuid.uuid4().hex,
    }
    with tracking_server(folder, env=env, arguments=("--app-name", "basic-auth")) as url:
        yield url


@contextmanager
def ftp_server(folder):
    """The URL of an FTP server that lets anyone write."""
    (port,) = free_ports(1)
    Path(folder, "root").mkdir()
    command = [sys.executable, "-m", "pyftpdlib", "-i", "127.0.0.1", "-p", port, "-w", "-d", "root"]
    with running(command, Path(folder, "ftp.log"), lambda: listening(port), cwd=folder):
        yield f"ftp://127.0.0.1:{port}"


@contextmanager
def model_server(uri, folder, env_manager="local"):
    """A function that posts a body to ``mlflow models serve`` and gives the response."""
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", uri, "--env-manager", env_manager]
    command += ["--host", "127.0.0.1", "--port", port]
    with running(command, Path(folder, f"serve-{port}.log"), lambda: listening(port), cwd=folder):
        yield lambda body: requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=300)


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture(scope="session")
def gcs_endpoint(tmp_path_factory):
    with gcs_server(tmp_path_factory.mktemp("gcs")) as url:
        yield url


@pytest.fixture
def s3_bucket(s3_endpoint, monkeypatch):
    """The name of a new bucket, with the variables set that lead to its server."""
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", s3_endpoint)
    return make_s3_bucket(s3_endpoint)


@pytest.fixture
def gcs_bucket(gcs_endpoint, monkeypatch):
    """The name of a new bucket, with the variables set that lead to its server."""
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs_endpoint)
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "tests")
    return make_gcs_bucket(gcs_endpoint)


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    """The URL of a tracking server with proxied artifacts."""
    with tracking_server(tmp_path_factory.mktemp("mlflow-server")) as url:
        yield url
