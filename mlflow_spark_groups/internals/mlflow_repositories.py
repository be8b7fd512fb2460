"""What MLflow's artifact repositories can do, but only under private names."""

from pathlib import Path

from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request


def open_repository(uri: str, tracking_uri: str | None) -> ArtifactRepository:
    return get_artifact_repository(uri, tracking_uri=tracking_uri)


def download_file(repository: ArtifactRepository, name: str, target: Path) -> None:
    """Unlike ``download_artifacts``, draws no progress bar, lists nothing and keeps the error's type."""
    repository._download_file(name, str(target))


def ping_server(repository: ArtifactRepository) -> None:
    """Fail within seconds if a proxy does not answer at all. MLflow's own calls retry for minutes."""
    if isinstance(repository, HttpArtifactRepository):
        server = get_default_host_creds(repository.artifact_uri.partition("/api/2.0/")[0])
        http_request(server, "/health", "GET", max_retries=3, backoff_factor=0.5, retry_codes=(), timeout=20)
