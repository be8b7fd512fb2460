"""Each kind of store behind a fault proxy, beside MLflow's own repository for the same place."""

import uuid
from dataclasses import dataclass

import mlflow
import pytest
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from tests.support.proxy import Proxy, fault_proxy


@dataclass
class Place:
    kind: str
    uri: str
    proxy: Proxy | None

    @property
    def stock(self):
        return get_artifact_repository(self.uri)


@pytest.fixture(params=["file", "s3", "gs", "proxy"])
def place(request, tmp_path, monkeypatch):
    kind, fixture = request.param, request.getfixturevalue
    if kind == "file":
        yield Place(kind, (tmp_path / "a store").as_uri(), None)
        return
    server = fixture({"s3": "s3_endpoint", "gs": "gcs_endpoint", "proxy": "mlflow_server"}[kind])
    with fault_proxy(server) as proxy:
        if kind == "proxy":
            monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
            monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
            mlflow.set_tracking_uri(proxy.url)
            yield Place(kind, f"mlflow-artifacts:/{uuid.uuid4().hex}/root", proxy)
            mlflow.set_tracking_uri(None)
        else:
            bucket = fixture({"s3": "s3_bucket", "gs": "gcs_bucket"}[kind])
            monkeypatch.setenv(
                {"s3": "MLFLOW_S3_ENDPOINT_URL", "gs": "STORAGE_EMULATOR_HOST"}[kind], proxy.url
            )
            yield Place(kind, f"{kind}://{bucket}/some/root", proxy)
