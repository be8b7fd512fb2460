"""The product outside its checkout, in new environments. These tests download what is not cached."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.svm import SVR

from tests.support.data import assert_close, fit_each, predict_each, sales, saved
from tests.support.servers import model_server

pytestmark = pytest.mark.slow
REPOSITORY = Path(__file__).parents[2]
BASE_INSTALL = """
import importlib.util, mlflow_spark_groups as sg
assert not [name for name in ("pyspark", "torch", "boto3") if importlib.util.find_spec(name)]
for uri, extra in (("s3://bucket/model", "s3"), ("gs://bucket/model", "gcs")):
    try:
        sg.load_model(uri)
    except sg.GroupsError as error:
        assert f"[{extra}]" in str(error), error
"""
MAIN_JOB = """
import importlib.resources, os, mlflow, mlflow_spark_groups as sg
from pyspark.sql import SparkSession, functions as F
from sklearn.linear_model import LinearRegression

assert "site-packages" in sg.__file__ and importlib.resources.files(sg).joinpath("py.typed").is_file()
mlflow.set_experiment(experiment_id=mlflow.create_experiment("job", f"spark-file://{os.getcwd()}/artifacts"))
spark = SparkSession.builder.master("local[1]").getOrCreate()
df = spark.range(60).selectExpr("id % 3 as store", "id * 1D as price", "id * (id % 3) * 1D as sales")
uri = sg.train(df, LinearRegression(), group_by="store", target="sales").model_uri
scored = df.withColumn("prediction", mlflow.pyfunc.spark_udf(spark, uri)(F.struct("store", "price")))
assert all(abs(row.sales - row.prediction) < 1e-9 for row in scored.collect())
assert "<script" in open(f"{mlflow.artifacts.download_artifacts(uri)}/report.html").read()
"""


@pytest.fixture(autouse=True)
def outside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UV_NATIVE_TLS", "1")
    for name in ("PYTHONPATH", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID", "SPARK_HOME"):
        monkeypatch.delenv(name, raising=False)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A wheel, built by way of an sdist, and a git repository, of the files that this checkout would commit."""
    folder = tmp_path_factory.mktemp("sources")
    listed = subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=REPOSITORY, text=True
    )
    for name in listed.splitlines():
        (folder / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, folder / "clone" / name)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All"],
    ):
        run("git", *command, cwd=folder / "clone")
    run("uv", "build", folder / "clone", "-o", folder, env=os.environ | {"UV_NATIVE_TLS": "1"})
    return {"wheel": next(folder.glob("*.whl")).as_uri(), "git": f"git+{(folder / 'clone').as_uri()}"}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """One environment for all forms, so that the libraries are installed and compiled once."""
    run("uv", "venv", "--python", sys.executable, folder := tmp_path_factory.mktemp("new"))
    return folder / "bin" / "python"


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_install_runs_the_main_job(sources, python, form, monkeypatch):
    monkeypatch.setenv("PYSPARK_PYTHON", str(python))
    monkeypatch.setenv("PATH", f"{python.parent}{os.pathsep}{os.environ['PATH']}")
    # --exact removes all that this form does not ask for.
    run("uv", "pip", "install", "--exact", "--python", python, f"mlflow-spark-groups @ {sources[form]}")
    run(python, "-c", BASE_INSTALL)
    run(python.with_name("mlflow-spark-groups"), "--help")
    run("uv", "pip", "install", "--python", python, f"mlflow-spark-groups[spark] @ {sources[form]}")
    run(python, "-c", MAIN_JOB)


def test_mlflow_restores_a_model_from_its_own_files(tmp_path, monkeypatch):
    df = sales()
    models = fit_each(df, RandomForestRegressor(3)) | {0: fit_each(df, SVR())[0]}
    saved(models, tmp_path / "pack")
    body = {"dataframe_split": df.drop(columns="sales").to_dict("split", index=False)}
    (tmp_path / "rows.json").write_text(json.dumps(body))
    monkeypatch.setenv("MLFLOW_ENV_ROOT", str(tmp_path / "environments"))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    predict = (sys.executable, "-m", "mlflow", "models", "predict", "--env-manager", "uv")
    run(*predict, "-m", tmp_path / "pack", "-i", "rows.json", "-o", "scored.json")
    with model_server(tmp_path / "pack", tmp_path, "uv") as post:
        served = post(body).json()
    for answer in (json.loads((tmp_path / "scored.json").read_text()), served):
        assert_close([row["prediction"] for row in answer["predictions"]], predict_each(models, df))
    (site,) = (tmp_path / "environments").rglob("site-packages")
    assert (site / "numba").exists() and not list(site.glob("*spark*"))


@pytest.mark.skipif("MLFLOW_CONDA_HOME" not in os.environ, reason="MLFLOW_CONDA_HOME names no conda")
def test_mlflow_run_builds_the_conda_environment_and_runs_the_main_job(sources, tmp_path, monkeypatch):
    for name in ("PYSPARK_PYTHON", "VIRTUAL_ENV", "JAVA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CONDA_ENVS_PATH", str(tmp_path / "environments"))
    monkeypatch.setenv("CONDA_REGISTER_ENVS", "false")
    monkeypatch.setenv("PIP_COMPILE", "false")  # most of what is installed is never imported
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    project = unquote(sources["git"].removeprefix("git+file://"))
    run(sys.executable, "-m", "mlflow", "run", project, "-P", f"output={tmp_path / 'out'}")

    scored = pd.read_parquet(tmp_path / "out" / "scored.parquet")
    assert scored["prediction"].count() == len(scored) > 50_000
    (environment,) = (tmp_path / "environments").glob("mlflow-*")
    assert (environment / "bin" / "java").exists() and (environment / "bin" / "mlflow-spark-groups").exists()
