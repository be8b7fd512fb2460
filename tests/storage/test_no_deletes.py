"""Stores that refuse to delete, or that only seem to: training needs no more than to write, list and read."""

import uuid

import mlflow
import pytest
from mlflow.store.artifact import azure_data_lake_artifact_repo
from mlflow.store.artifact.artifact_repository_registry import _artifact_repository_registry as registry
from mlflow.store.artifact.databricks_logged_model_artifact_repo import (
    DatabricksLoggedModelArtifactRepository,
)
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from sklearn.linear_model import Ridge

from mlflow_spark_groups.errors import GroupsError, MissingFileError, StorageError
from mlflow_spark_groups.storage.store import Store
from tests.support.data import assert_close, fit_each, predict_each, sales, to_spark, trained
from tests.support.data_lake import DataLake
from tests.support.proxy import fault_proxy
from tests.support.servers import auth_server, ftp_server

PASSWORD = "a-long-password"


@pytest.fixture(scope="module")
def server_with_logins(tmp_path_factory):
    from mlflow.server.auth.client import AuthServiceClient

    with auth_server(tmp_path_factory.mktemp("auth"), PASSWORD) as url:
        AuthServiceClient(url.replace("//", f"//admin:{PASSWORD}@")).create_user("editor", PASSWORD)
        yield url


@pytest.fixture
def editor(server_with_logins):
    """Whoever creates an experiment may MANAGE it, so the administrator does."""
    administrator = mlflow.MlflowClient(server_with_logins.replace("//", f"//admin:{PASSWORD}@"))
    created = administrator.create_experiment(uuid.uuid4().hex)
    mlflow.set_tracking_uri(server_with_logins.replace("//", f"//editor:{PASSWORD}@"))
    return created


@pytest.fixture
def ftp(tracking_uri, tmp_path):
    with ftp_server(tmp_path) as url:
        yield experiment_at(f"{url}/root", tracking_uri)


@pytest.fixture
def abfss(tracking_uri, monkeypatch):
    """MLflow's repository and Azure's SDK are the real ones. Only the account's address is replaced."""
    from azure.storage.filedatalake import DataLakeServiceClient

    with fault_proxy("http://127.0.0.1:1") as server:
        server.rule = DataLake("models")
        client = DataLakeServiceClient(f"{server.url}/account")
        monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sig=unused")  # so that no other login is looked for
        monkeypatch.setattr(azure_data_lake_artifact_repo, "_get_data_lake_client", lambda **_: client)
        yield experiment_at("abfss://models@account.dfs.core.windows.net/root", tracking_uri)


@pytest.fixture
def databricks(tracking_uri, tmp_path, monkeypatch):
    """A local folder with the ``delete_artifacts`` of Databricks' logged models, which does nothing."""

    class Repository(LocalArtifactRepository):
        delete_artifacts = DatabricksLoggedModelArtifactRepository.delete_artifacts

    def create(uri, **_):
        return Repository(uri.replace("keeping:", "file:"))

    monkeypatch.setitem(registry._registry, "keeping", create)
    return experiment_at(f"keeping://{tmp_path}/root", tracking_uri)


def experiment_at(location, tracking_uri):
    mlflow.set_tracking_uri(tracking_uri)
    return mlflow.create_experiment(uuid.uuid4().hex, location)


# Not with the oldest MLflow, whose auth server fails every request under its default web server.
@pytest.fixture(
    params=[
        "editor",
        *(pytest.param(kind, marks=pytest.mark.core) for kind in ("ftp", "abfss", "databricks")),
    ]
)
def location(request):
    """The artifact location of a new, active experiment."""
    yield mlflow.set_experiment(experiment_id=request.getfixturevalue(request.param)).artifact_location
    mlflow.end_run()
    mlflow.set_tracking_uri(None)


def test_a_new_folder_is_empty_and_discarded_files_remain(location):
    store = Store(f"{location}/new")
    assert store.list() == store.children("deeper") == {}
    with pytest.raises(MissingFileError):
        store.get("deeper/file")
    store.put("deeper/file", b"123")
    store.put("empty", b"")
    assert store.discard(["deeper/file", "absent"]) == {"deeper/file"}
    assert store.discard() == {"deeper/file", "empty"}
    assert (store.read("deeper/file", 1, 5), store.get("empty")) == (b"23", b"")


@pytest.mark.core
def test_a_missing_azure_file_system_is_not_an_empty_folder(abfss):
    with pytest.raises(StorageError, match="(?s)FilesystemNotFound.*Create the bucket"):
        Store("abfss://absent@account.dfs.core.windows.net/root").list()


def test_training_needs_no_right_to_delete(location):
    df = sales()
    assert_close(trained(df, Ridge()).predict(df), predict_each(fit_each(df, Ridge()), df))


@pytest.mark.parametrize("location", ["editor", "ftp"], indirect=True)
def test_nor_does_training_on_spark(location, spark, tmp_path):
    df = sales()
    model = trained(to_spark(spark, df, tmp_path), Ridge())
    assert_close(model.predict(df), predict_each(fit_each(df, Ridge()), df))


def test_a_failed_job_reports_its_cause_and_not_the_clean_up(location):
    with pytest.raises(GroupsError, match="NaN"):
        trained(sales().assign(price=float("nan")), Ridge())
    assert [model.status for model in mlflow.search_logged_models(output_format="list")] == ["FAILED"]
