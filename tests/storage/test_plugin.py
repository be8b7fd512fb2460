"""The spark-* schemes behave as MLflow's own repositories do, through MLflow's own calls."""

import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import mlflow
import pytest
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from sklearn.dummy import DummyRegressor

from mlflow_spark_groups.errors import AccessError, StorageError
from mlflow_spark_groups.storage.store import Store

pytestmark = pytest.mark.core

FILES = {"top.txt": b"top", "empty": b"", "a/b.html": b"<p>", "a/b/c d.bin": b"\0\1", "ab/e.gz": b"not gzip"}
# MLflow 3.4 wraps every error of a download in one without a code, whatever the repository.
KEEPS_ERROR_CODES = not mlflow.__version__.startswith("3.4.")
direct = pytest.mark.parametrize("place", ["file", "s3", "gs"], indirect=True)


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture
def source(tmp_path):
    for name, data in FILES.items():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_bytes(data)
    return tmp_path / "source"


@direct
def test_the_contract_matches_the_stock_repository(place, source):
    plugin, stock = get_artifact_repository(f"spark-{place.uri}"), place.stock
    plugin.log_artifacts(str(source), "logged/")
    plugin.log_artifact(str(source / "top.txt"))
    for path in (None, "", "logged", "logged/a", "logged/top.txt", "absent"):
        assert plugin.list_artifacts(path) == stock.list_artifacts(path)
    assert (
        contents(plugin.download_artifacts("logged")) == contents(stock.download_artifacts("logged")) == FILES
    )
    assert Path(plugin.download_artifacts("logged/a/b.html")).read_bytes() == b"<p>"
    with pytest.raises(MlflowException, match="absent") as caught:
        plugin.download_artifacts("absent")
    assert caught.value.error_code == ("RESOURCE_DOES_NOT_EXIST" if KEEPS_ERROR_CODES else "INTERNAL_ERROR")

    plugin.delete_artifacts("logged/a")
    plugin.delete_artifacts("logged/top.txt")
    assert contents(stock.download_artifacts("logged")).keys() == {"ab/e.gz", "empty"}
    plugin.delete_artifacts()
    assert Store(place.uri).list() == {}


def test_bad_paths_are_refused(source, tmp_path):
    plugin = get_artifact_repository(f"spark-file://{tmp_path}/root")
    with pytest.raises(StorageError, match="inside"):
        plugin.log_artifacts(str(source), "../outside")
    with pytest.raises(StorageError, match="inside"):
        plugin.delete_artifacts("../source")
    with pytest.raises(StorageError, match="no such file on this machine"):
        plugin.log_artifact(str(source / "absent"))
    assert contents(source) == FILES


@direct
def test_another_flavor_logs_registers_and_loads(place, tracking_uri):
    mlflow.set_tracking_uri(tracking_uri)
    created = mlflow.create_experiment(place.uri, f"spark-{place.uri}")
    name = f"plugin-{place.kind}"
    with mlflow.start_run(experiment_id=created):
        model = DummyRegressor().fit([[0]], [7.0])
        options = {"pip_requirements": [], "serialization_format": "pickle", "registered_model_name": name}
        mlflow.sklearn.log_model(model, name="model", **options)
    assert mlflow.sklearn.load_model(f"models:/{name}/1").predict([[1]]) == [7.0]


def test_the_server_shows_artifacts(mlflow_server, tmp_path):
    client = mlflow.MlflowClient(mlflow_server)
    run = client.create_run(client.create_experiment(str(tmp_path), f"spark-{tmp_path.as_uri()}")).info.run_id
    client.log_text(run, "hello", "notes/a.txt")
    url = f"{mlflow_server}/get-artifact?run_id={run}&path=notes/"
    assert urllib.request.urlopen(url + "a.txt").read() == b"hello"
    with pytest.raises(urllib.error.HTTPError, match="404" if KEEPS_ERROR_CODES else "500"):
        urllib.request.urlopen(url + "absent.txt")


@pytest.mark.parametrize("root", ["experiment/run/artifacts", "experiment/models/m-1/artifacts"])
def test_a_container_s_own_disk_is_refused(root, source, tmp_path, monkeypatch):
    from pyspark import TaskContext

    monkeypatch.setattr(TaskContext, "get", object)
    monkeypatch.setenv("CONTAINER_ID", "container_1_0001_01_000002")
    plugin = get_artifact_repository(f"spark-file://{tmp_path}/{root}")
    with pytest.raises(AccessError, match="no folder .*experiment, so what it logged there would be lost"):
        plugin.log_artifacts(str(source))
    (tmp_path / "experiment").mkdir()
    plugin.log_artifacts(str(source))
    assert contents(tmp_path / root) == FILES


@pytest.mark.parametrize("first", ["mlflow", "mlflow_spark_groups.storage.repository"])
def test_schemes_register_in_any_import_order_and_cost_nothing(first):
    script = f"""if True:
        import sys, {first}, mlflow
        print(*sorted(name for name in sys.modules if name.startswith(("mlflow_spark_groups.", "boto"))))
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository as get
        print(*{{type(get(uri)).__name__ for uri in ("spark-s3://b/x", "spark-gs://b/x", "spark-file:///x")}})
    """
    loaded, kinds = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert kinds == "SparkArtifactRepository"
    if first == "mlflow":
        assert loaded == "mlflow_spark_groups.storage mlflow_spark_groups.storage.plugin"
