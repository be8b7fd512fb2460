"""The address of a logged model's files in the MLflow UI."""

import os
import sys
from urllib.parse import urlencode, urlsplit

import mlflow
from mlflow.entities import LoggedModel
from mlflow.environment_variables import MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT


def artifacts_url(server: str, model: LoggedModel) -> str:
    """The model's Artifacts tab; the UI has no address for one of a model's files."""
    parts = urlsplit(server)
    host = parts.netloc.rpartition("@")[2]  # without a user's name and password
    query = {"workflowType": "machine_learning"}  # a fresh UI is in GenAI mode, which lists no models
    if workspace := os.environ.get("MLFLOW_WORKSPACE"):
        query["workspace"] = workspace
    page = f"experiments/{model.experiment_id}/models/{model.model_id}/artifacts"
    return f"{parts.scheme}://{host}{parts.path.rstrip('/')}/#/{page}?{urlencode(query)}"


def show_link(model: LoggedModel) -> None:
    """As MLflow shows a run's: on stdout, if tracking goes to a server, and unless its variable says not to."""
    server = mlflow.get_tracking_uri()
    if urlsplit(server).scheme in ("http", "https") and not MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT.get():
        sys.stdout.write(f"View report.html of {model.name} at: {artifacts_url(server, model)}\n")
