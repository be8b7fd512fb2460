"""Finding the copy of a pack that Spark has sent. For Databricks, MLflow's lookup of its own is the oracle."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from mlflow.pyfunc.dbconnect_artifact_cache import DBConnectArtifactCache
from pyspark import SparkFiles, TaskContext
from sklearn.linear_model import Ridge

from mlflow_spark_groups.api.model import GroupedModel, pack_of
from mlflow_spark_groups.engines.spark import pack_copies
from mlflow_spark_groups.engines.spark.pack_copies import SentCopy
from mlflow_spark_groups.errors import MissingFileError
from mlflow_spark_groups.internals import databricks
from tests.support.data import assert_close, fit_each, predict_each, sales, saved

NAME = "pack.tar.gz"


@pytest.fixture
def sandbox(monkeypatch, tmp_path):
    monkeypatch.setattr(SparkFiles, "_sc", None)
    monkeypatch.setattr(TaskContext, "_taskContext", SimpleNamespace())
    monkeypatch.chdir(tmp_path)


def where_mlflow_looks():
    archives = DBConnectArtifactCache(None)
    archives._cache["model"] = NAME
    return Path(archives.get_unpacked_artifact_dir("model"))


@pytest.mark.parametrize("compute", ["dedicated", "older sandbox", "newer sandbox"])
def test_a_copy_is_found_where_mlflow_finds_its_own(sandbox, compute, monkeypatch, tmp_path):
    if compute != "dedicated":
        monkeypatch.setenv("DB_SESSION_UUID", "a-session")
    if compute == "newer sandbox":
        TaskContext.get().artifactDir = lambda: str(tmp_path / "artifacts")
    place = where_mlflow_looks()
    if place.is_relative_to(databricks.SESSION_ARTIFACTS):  # a test may not write there
        place = tmp_path / "nfs" / place.relative_to(databricks.SESSION_ARTIFACTS)
        monkeypatch.setattr(databricks, "SESSION_ARTIFACTS", tmp_path / "nfs")
    assert place.is_relative_to(tmp_path)
    models = fit_each(sales(), Ridge())
    pack = pack_of(saved(models, tmp_path / "driver"))
    place.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(tmp_path / "driver", place)
    assert_close(GroupedModel(SentCopy(pack, NAME).open()).predict(sales()), predict_each(models, sales()))


def test_a_copy_that_never_came_is_named_with_the_places_searched(sandbox, monkeypatch, tmp_path):
    monkeypatch.setenv("DB_SESSION_UUID", "a-session")
    TaskContext.get().artifactDir = lambda: str(tmp_path / "artifacts")
    monkeypatch.setattr(databricks, "SESSION_ARTIFACTS", tmp_path / "nfs")
    with pytest.raises(MissingFileError, match=f"{NAME} in any of .*artifacts/archives.*executors can read"):
        SentCopy(None, NAME).open()


def test_classic_spark_scores_from_the_copy_alone(spark, monkeypatch, tmp_path):
    monkeypatch.setattr(pack_copies, "_reachable", lambda spark, pack: False)
    rows = sales(seed=5)
    models = fit_each(rows, Ridge())
    scored = saved(models, tmp_path / "driver").transform(spark.createDataFrame(rows))
    shutil.rmtree(tmp_path / "driver")
    result = scored.toPandas()
    assert_close(result.prediction, predict_each(models, result))
