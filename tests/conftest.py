"""Keeps every test on loopback, and gives the parts that most tests share."""

import os
import sys

import pytest
from hypothesis import settings

from tests.support.clusters import QUICK_JVM

os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    SPARK_LOCAL_IP="127.0.0.1",
    AWS_ACCESS_KEY_ID="dummy-key-id",
    AWS_SECRET_ACCESS_KEY="dummy-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    MLFLOW_SPARK_GROUPS_COMPILE="always",  # or jobs as small as these would never reach the compiled kernels
    SPARK_SUBMIT_OPTS=QUICK_JVM,
    PYSPARK_PYTHON=sys.executable,
    PATH=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # the many processes that tests start would each compile anew
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.servers"]


@pytest.fixture(scope="session")
def spark():
    from pyspark.sql import SparkSession

    session = (
        SparkSession.builder.master("local[2]")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.sql.shuffle.partitions", "4")
        .getOrCreate()
    )
    session.sparkContext.setLogLevel("OFF")
    yield session
    session.stop()


@pytest.fixture(scope="session")
def tracking_uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('tracking')}/mlflow.db"


@pytest.fixture
def experiment(tracking_uri, tmp_path):
    """A new, active experiment whose artifacts go to ``tmp_path / "artifacts"``. All tests share its registry."""
    import mlflow

    mlflow.set_tracking_uri(tracking_uri)
    created = mlflow.create_experiment(str(tmp_path), artifact_location=str(tmp_path / "artifacts"))
    yield mlflow.set_experiment(experiment_id=created)
    mlflow.end_run()


@pytest.fixture(autouse=True)
def _no_experiment_left_behind():
    """``set_experiment`` exports its id, which a later test's process would look for in its own store."""
    yield
    os.environ.pop("MLFLOW_EXPERIMENT_ID", None)


@pytest.fixture
def tiny_batches(spark):
    """Arrow batches of 7 rows, so that groups span them."""
    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", "7")
    yield
    spark.conf.unset("spark.sql.execution.arrow.maxRecordsPerBatch")
