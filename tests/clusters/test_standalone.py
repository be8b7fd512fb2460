"""The main job on a standalone cluster, whose executors run as another user with HOME=/home/."""

import json
import os
from pathlib import Path

import mlflow
import pytest

import mlflow_spark_groups as sg
from mlflow_spark_groups.storage.store import Store
from tests.clusters import jobs
from tests.support.clusters import can_isolate

pytestmark = pytest.mark.slow
unwritable_home = pytest.mark.skipif(
    os.access("/home", os.W_OK) and not can_isolate(), reason="cannot run executors as an unprivileged user"
)
own_disks = pytest.mark.skipif(not can_isolate(), reason="cannot give executors a disk of their own")


@pytest.mark.parametrize("scheme", ["spark-s3", "s3", "spark-gs", "gs", "proxy"])
def test_executors_upload_and_score(equipped, experiment_at, scheme):
    _, relayed = equipped.run(jobs.main_job, experiment_at(scheme))
    assert not relayed


@pytest.mark.parametrize("scheme", ["file", "spark-file"])
def test_a_shared_folder(equipped, experiment_at, scheme):
    _, relayed = equipped.run(jobs.main_job, experiment_at(scheme))
    assert not relayed


@unwritable_home
def test_a_fit_that_writes_under_home(equipped, experiment_at, monkeypatch, folder):
    uri = equipped.run(jobs.train, experiment_at("s3"), jobs.Homely())
    place = equipped.run(jobs.place_of, uri)
    assert place["user"] != 0 and place["home"] != "/home/"
    assert not place["code"].startswith(str(folder))  # the installed copy, though one was shipped

    monkeypatch.setenv("MLFLOW_SPARK_GROUPS_HOME", str(folder / "chosen"))
    equipped.run(jobs.train, experiment_at("s3"), jobs.Homely())
    assert (folder / "chosen" / ".from-a-child").exists()

    monkeypatch.setenv("MLFLOW_SPARK_GROUPS_HOME", "off")
    with pytest.raises(sg.GroupsError, match="Permission denied: '/home/.from-python'"):
        equipped.run(jobs.train, experiment_at("s3"), jobs.Homely())


@pytest.mark.parametrize("scheme", ["spark-s3", "spark-gs"])
def test_a_user_s_own_udf_logs_artifacts(equipped, experiment_at, client, scheme):
    run = client.create_run(experiment_at(scheme)).info
    endpoints = {
        name: os.environ.get(name, "") for name in ("MLFLOW_S3_ENDPOINT_URL", "STORAGE_EMULATOR_HOST")
    }
    assert equipped.run(jobs.log_from_a_udf, run.run_id, client.tracking_uri, endpoints) == {True}
    logged = Path(mlflow.artifacts.download_artifacts(run.artifact_uri.removeprefix("spark-") + "/rows"))
    assert {file.name: file.read_text() for file in logged.iterdir()} == {
        f"{n}.txt": "40" for n in range(jobs.GROUPS)
    }


def test_encryption_follows_one_job_only(equipped, experiment_at, s3_proxy, monkeypatch):
    for algorithm in ("AES256", None):
        extra = {"ServerSideEncryption": algorithm} if algorithm else {}
        monkeypatch.setenv("MLFLOW_S3_UPLOAD_EXTRA_ARGS", json.dumps(extra))
        s3_proxy.requests.clear()
        equipped.run(jobs.train, experiment_at("s3"))
        uploads = [request for request in s3_proxy.requests if request.method == "PUT"]
        assert {request.headers.get("x-amz-server-side-encryption") for request in uploads} == {algorithm}


def test_no_secret_is_stored_logged_or_shown(equipped, experiment_at, client, s3_proxy, folder, monkeypatch):
    secret = "sesame".ljust(32, "7")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri.replace("//", f"//ann:{secret}@"))
    monkeypatch.setenv("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # MLflow's own link to the run
    key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": secret}
    monkeypatch.setenv("MLFLOW_S3_UPLOAD_EXTRA_ARGS", json.dumps(key))
    texts = {}
    for scheme in ("proxy", "s3"):
        uri, relayed = equipped.run(jobs.main_job, experiment_at(scheme), through_udf=False)
        assert not relayed
        model = client.get_logged_model(uri.removeprefix("models:/"))
        store = Store(model.artifact_location)
        texts |= {f"{store}/{name}": store.get(name) for name in store.list()}
        texts[uri] = f"{model} {client.get_run(model.source_run_id)}".encode()
    s3_proxy.rule = lambda request: 400 if request.path.endswith(".parquet") else None
    with pytest.raises(sg.GroupsError, match="Could not write") as caught:
        equipped.run(jobs.train, experiment_at("s3"))
    texts["the error"] = f"{caught.value} {caught.value.__notes__}".encode()

    for pattern in ("*.log", "work-*/*/*/std*", "app-*", "eventlog*/*"):
        texts |= {str(file): file.read_bytes() for file in folder.glob(pattern) if file.is_file()}
    assert any(b"SparkListenerSQLExecutionStart" in text for text in texts.values())
    secrets = [secret.encode(), os.environ["AWS_SECRET_ACCESS_KEY"].encode()]
    assert [name for name, text in texts.items() if any(each in text for each in secrets)] == []


def test_executors_without_the_package_or_the_user_s_module(bare, experiment_at, folder):
    uri, relayed = bare.run(jobs.main_job, experiment_at("gs"), jobs.Homely())
    assert not relayed
    assert bare.run(jobs.place_of, uri)["code"].startswith(str(folder))


def test_executors_without_credentials(bare, experiment_at):
    _, relayed = bare.run(jobs.main_job, experiment_at("spark-s3"), jobs.Homely(), through_udf=False)
    assert relayed


@own_disks
def test_a_folder_that_each_machine_has_its_own_of(bare, experiment_at, folder):
    _, relayed = bare.run(jobs.main_job, experiment_at(str(folder / "private" / "artifacts")), jobs.Homely())
    assert relayed


def test_a_missing_dependency_is_named(bare, experiment_at):
    lightgbm = pytest.importorskip("lightgbm")
    with pytest.raises(sg.GroupsError, match="no module 'lightgbm'.*Install it on every executor"):
        bare.run(jobs.train, experiment_at("gs"), lightgbm.LGBMRegressor())


def test_a_network_with_dropout_and_batch_norm(bare, experiment_at):
    assert (bare.run(jobs.score_a_network, experiment_at("file")) < 1e-5).all()
