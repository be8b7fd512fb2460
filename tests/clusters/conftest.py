"""One standalone cluster for all these tests, with two applications on it."""

import os
import uuid
from contextlib import ExitStack
from functools import partial

import mlflow
import pytest

from tests.support.clusters import open_folder, python_without, standalone_cluster, with_small_disk
from tests.support.driver import spark_driver
from tests.support.proxy import fault_proxy

KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


@pytest.fixture(scope="package")
def folder():
    with open_folder() as path:
        yield path


@pytest.fixture(scope="package")
def bare_python(folder):
    return python_without(folder / "bare", "mlflow_spark_groups", "lightgbm")


@pytest.fixture(scope="package")
def application(folder):
    """Gives a named application's driver, which is started again if a test has killed it."""
    with standalone_cluster(folder) as master, ExitStack() as stack:
        drivers, recipes = {}, {}

        def get(name, settings=None, env=None):
            settings, env = recipes.setdefault(name, (settings, env))
            if name not in drivers or drivers[name].process.poll() is not None:
                settings = {"spark.cores.max": "2", "spark.executor.cores": "1"} | settings
                wrap = partial(with_small_disk, folder=folder / "small-disk")
                drivers[name] = stack.enter_context(spark_driver(master, folder, settings, env, wrap))
            return drivers[name]

        yield get


@pytest.fixture
def equipped(application, folder):
    """Executors with this package, and with keys for S3. The event log holds all that the Spark UI shows."""
    settings = {f"spark.executorEnv.{name}": os.environ[name] for name in KEYS}
    settings |= {"spark.eventLog.enabled": "true", "spark.eventLog.compress": "false"}
    return application("equipped", settings | {"spark.eventLog.dir": str(folder)})


@pytest.fixture
def bare(application, bare_python):
    """Executors with neither this package nor credentials, and with speculation."""
    settings = {"": "true", ".quantile": "0.75", ".minTaskRuntime": "3s", ".efficiency.enabled": "false"}
    settings = {f"spark.speculation{name}": value for name, value in settings.items()}
    return application("bare", settings, {"PYSPARK_PYTHON": bare_python})


@pytest.fixture
def client(mlflow_server, monkeypatch):
    mlflow.set_tracking_uri(mlflow_server)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    yield mlflow.MlflowClient(mlflow_server)
    mlflow.set_tracking_uri(None)


@pytest.fixture
def experiment_at(client, folder, request):
    """Makes an experiment, at a URI or else in a new place of the given scheme."""

    def create(where):
        name, kind = uuid.uuid4().hex, where.removeprefix("spark-")
        if kind in ("s3", "gs"):
            where += f"://{request.getfixturevalue({'s3': 's3_bucket', 'gs': 'gcs_bucket'}[kind])}/{name}"
        elif kind == "file":
            where += f"://{folder}/{name}"
        return client.create_experiment(name, None if kind == "proxy" else where)

    return create


@pytest.fixture
def s3_proxy(s3_bucket, s3_endpoint, monkeypatch):
    with fault_proxy(s3_endpoint) as proxy:
        monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", proxy.url)
        yield proxy
