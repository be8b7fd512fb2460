"""Model URIs under Unity Catalog: MLflow's own repository for it, with a local registry and folder behind it."""

import shutil
import uuid
from pathlib import Path

import mlflow
import pytest
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.artifact.unity_catalog_models_artifact_repo import UnityCatalogModelsArtifactRepository
from mlflow.tracking._model_registry import utils as registries
from sklearn.linear_model import Ridge

import mlflow_spark_groups as sg
from mlflow_spark_groups.api.model import pack_of
from mlflow_spark_groups.errors import InputError
from tests.support.data import assert_close, fit_each, predict_each, sales

MODELS = fit_each(sales(), Ridge())


@pytest.fixture
def registered(experiment, tracking_uri, monkeypatch, tmp_path):
    """A registered name with the alias "champion", its logged model, and that model's folder."""
    name = f"main.sales.m{uuid.uuid4().hex}"
    info = sg.log_model(MODELS, group_by="store", registered_model_name=name)
    mlflow.MlflowClient().set_registered_model_alias(name, "champion", "1")
    folder = Path(mlflow.get_logged_model(info.model_id).artifact_location)
    catalog = LocalArtifactRepository(str(shutil.copytree(folder, tmp_path / "catalog")))
    store = registries._get_store(tracking_uri)
    monkeypatch.setitem(registries._get_store_registry()._registry, "databricks-uc", lambda **_: store)
    monkeypatch.setattr(UnityCatalogModelsArtifactRepository, "_get_artifact_repo", lambda *_, **__: catalog)
    monkeypatch.setattr(registries, "_registry_uri", "databricks-uc")
    return name, info, folder


def folder_read(uri):
    model = sg.load_model(uri)
    assert_close(model.predict(sales()), predict_each(MODELS, sales()))
    return pack_of(model).store.local_path


def test_ids_versions_and_aliases_are_read_in_place(registered):
    name, info, folder = registered
    for uri in (f"models:/{info.model_id}", f"models:/{name}/1", f"models:/{name}@champion"):
        assert folder_read(uri) == folder


@pytest.mark.parametrize("fate", ["deleted", "emptied", "overwritten"])
def test_a_version_is_downloaded_when_its_logged_model_will_not_do(registered, fate):
    name, info, folder = registered
    if fate == "deleted":
        mlflow.MlflowClient().delete_logged_model(info.model_id)
    else:
        shutil.rmtree(folder)
    if fate == "overwritten":
        sg.save_model(fit_each(sales(seed=1), Ridge()), folder, group_by="store")
    assert folder_read(f"models:/{name}@champion") != folder


def test_an_unknown_alias_is_named(registered):
    with pytest.raises(InputError, match="@nobody was not found"):
        sg.load_model(f"models:/{registered[0]}@nobody")
