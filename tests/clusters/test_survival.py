"""Each fault ends in a complete, correct pack, or in a clear error with nothing to load."""

import os
import signal
import threading
import time

import psutil
import pytest

import mlflow_spark_groups as sg
from mlflow_spark_groups.errors import AccessError, StorageError
from mlflow_spark_groups.storage.store import Store
from mlflow_spark_groups.training.checkpoint import SAVE_SECONDS
from tests.clusters import jobs
from tests.support.clusters import can_isolate
from tests.support.processes import wait_until
from tests.support.proxy import fault_proxy, first

pytestmark = pytest.mark.slow


def is_shard(request):
    named = request.path.encode() + request.body[:300]  # the name is in the body on GCS
    return request.method in ("PUT", "POST") and b"shards/" in named and b".parquet" in named


class Hold:
    """A rule that keeps the first shard back, until it is released."""

    def __init__(self):
        self.request = None
        self.release = threading.Event()
        self._chosen = first(1, True, is_shard)

    def __call__(self, request):
        if self._chosen(request):
            self.request = request
            self.release.wait(300)

    def wait(self):
        return wait_until(lambda: self.request, "an upload")


def assert_nothing_loads(client, experiment):
    assert not client.search_registered_models(f"name = 'sales-{experiment}'")
    (model,) = client.search_logged_models([experiment])
    assert model.status != "READY"
    with pytest.raises(sg.GroupsError):
        sg.load_model(model.model_uri)


@pytest.fixture
def gcs_proxy(gcs_bucket, gcs_endpoint, monkeypatch):
    with fault_proxy(gcs_endpoint) as proxy:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", proxy.url)
        yield proxy


def test_503s_and_cut_connections(equipped, experiment_at, s3_proxy):
    def reading(request):
        return request.method == "GET" and request.path.endswith(".parquet")

    rules = [first(2, 503, is_shard), first(2, "drop", is_shard), first(2, "cut", reading)]
    s3_proxy.rule = lambda request: next(filter(None, (rule(request) for rule in rules)), None)
    uri, relayed = equipped.run(jobs.main_job, experiment_at("spark-s3"), through_udf=False)
    assert not relayed and equipped.run(jobs.check, uri) == []


def test_a_retried_task(equipped, experiment_at, s3_proxy):
    s3_proxy.rule = first(2, 400, is_shard)  # which boto3 does not retry, so Spark must
    assert equipped.run(jobs.check, equipped.run(jobs.train, experiment_at("spark-s3"))) == []


def test_two_jobs_at_once(equipped, experiment_at, s3_proxy, client):
    experiment, models = experiment_at("spark-s3"), set()

    def until_both_have_begun(request):
        if request.method == "PUT":
            models.add(request.path.partition("/artifacts/")[0])
            wait_until(lambda: len(models) == 2, "the other job")

    s3_proxy.rule = until_both_have_begun
    one, two = equipped.run(jobs.train_twice_at_once, experiment)
    assert equipped.run(jobs.check, one, seed=1) == equipped.run(jobs.check, two, seed=2) == []
    assert len(client.search_model_versions(f"name = 'sales-{experiment}'")) == 2


def test_a_missing_bucket(equipped, experiment_at, s3_bucket, client):
    experiment = experiment_at("spark-s3://no-such-bucket/models")
    with pytest.raises(StorageError, match="no-such-bucket.*Create the bucket"):
        equipped.run(jobs.train, experiment)
    assert_nothing_loads(client, experiment)


@pytest.mark.parametrize("denied", [".parquet", "manifest.json", "MLmodel"])
def test_denied_access(equipped, experiment_at, s3_proxy, client, denied):
    experiment = experiment_at("spark-s3")
    s3_proxy.rule = lambda request: 403 if request.method == "PUT" and request.path.endswith(denied) else None
    with pytest.raises(AccessError, match=f"Could not write '.*{denied}'.*403"):
        equipped.run(jobs.train, experiment)
    assert_nothing_loads(client, experiment)


@pytest.mark.skipif(not can_isolate(), reason="cannot mount a small disk")
def test_a_full_disk(equipped, experiment_at, folder, client):
    experiment = experiment_at(str(folder / "small-disk"))
    with pytest.raises(StorageError, match="No space left on device. Free some space"):
        equipped.run(jobs.train, experiment)
    assert_nothing_loads(client, experiment)
    assert equipped.run(jobs.files_in, folder / "small-disk") == []


def test_ctrl_c(equipped, experiment_at, s3_proxy, client):
    experiment, s3_proxy.rule = experiment_at("spark-s3"), (hold := Hold())
    equipped.start(jobs.train, experiment)
    hold.wait()
    os.killpg(equipped.process.pid, signal.SIGINT)
    with pytest.raises(RuntimeError, match="KeyboardInterrupt"):
        equipped.result()
    hold.release.set()
    assert_nothing_loads(client, experiment)
    assert client.search_logged_models([experiment])[0].status == "FAILED"
    assert equipped.run(jobs.check, equipped.run(jobs.train, experiment_at("spark-s3"))) == []


def test_an_executor_killed_mid_upload(equipped, experiment_at, s3_proxy, s3_bucket):
    experiment, s3_proxy.rule = experiment_at("spark-s3"), (hold := Hold())
    equipped.start(jobs.train, experiment)
    port = hold.wait().client_port
    pids = {link.pid for link in psutil.net_connections("tcp") if link.laddr.port == port}
    (worker,) = (process for process in psutil.Process().children(recursive=True) if process.pid in pids)
    executor = next(parent for parent in worker.parents() if parent.name() == "java")
    for process in (executor, worker):
        process.kill()
    hold.release.set()  # the store gets the shard, and nobody hears of it
    assert equipped.run(jobs.check, equipped.result()) == []
    assert any((sent.method, sent.path) == ("DELETE", hold.request.path) for sent in s3_proxy.requests)


def test_a_speculative_duplicate_whose_loser_arrives_after_the_commit(bare, experiment_at, gcs_proxy):
    gcs_proxy.rule = hold = Hold()
    uri = bare.run(jobs.train, experiment_at("gs"))
    assert hold.request and bare.run(jobs.check, uri) == []
    hold.release.set()
    wait_until(lambda: hold.request.answered, "the late shard")
    shard, *later = bare.run(jobs.check, uri)
    assert shard.encode() in hold.request.body
    # The loser goes on to upload the shard's records, unless Spark has ended it by then.
    assert later in ([], [shard.replace(".parquet", ".records")])


def test_a_driver_killed_at_nine_tenths_resumes(application, equipped, experiment_at, s3_bucket, folder):
    experiment, checkpoint = experiment_at("spark-s3"), f"s3://{s3_bucket}/saved"
    (notes := folder / experiment).mkdir()
    notes.chmod(0o777)
    (notes / "wait").touch()
    equipped.start(jobs.train, experiment, jobs.Slow(str(notes)), checkpoint=checkpoint)
    wait_until(lambda: len(list(notes.glob("fit-*"))) > 0.9 * jobs.GROUPS, "most of the fits")
    time.sleep(SAVE_SECONDS + 5)
    os.killpg(equipped.process.pid, signal.SIGKILL)
    equipped.process.wait()
    for file in notes.iterdir():
        file.unlink()

    uri = application("equipped").run(jobs.train, experiment, jobs.Slow(str(notes)), checkpoint=checkpoint)
    assert 0 < len(list(notes.iterdir())) < jobs.GROUPS / 3 and not Store(checkpoint).list()
    resumed, unbroken = (
        sg.load_model(uri),
        sg.load_model(application("equipped").run(jobs.train, experiment, jobs.Slow(str(notes)))),
    )
    assert resumed.groups.equals(unbroken.groups)
    assert resumed.predict(jobs.sales()).tolist() == unbroken.predict(jobs.sales()).tolist()


def test_a_group_that_kills_its_worker(bare, experiment_at):
    groups = sg.load_model(bare.run(jobs.train, experiment_at("file"), jobs.Deadly())).groups
    assert groups.index[groups.status == "failed"].tolist() == [
        jobs.sales().set_index("store").sales.idxmax()
    ]


def test_a_checkpoint_that_executors_cannot_reach(bare, experiment_at, s3_bucket):
    with pytest.raises(sg.GroupsError, match="An executor cannot read the checkpoint"):
        bare.run(jobs.train, experiment_at("file"), checkpoint=f"s3://{s3_bucket}/saved")


def test_a_killed_driver(bare, experiment_at, gcs_proxy, client):
    experiment, gcs_proxy.rule = experiment_at("gs"), (hold := Hold())
    bare.start(jobs.train, experiment)
    hold.wait()
    os.killpg(bare.process.pid, signal.SIGKILL)
    bare.process.wait()
    hold.release.set()
    wait_until(lambda: hold.request.answered, "the late shard")
    assert Store(client.get_experiment(experiment).artifact_location).list()
    assert_nothing_loads(client, experiment)
