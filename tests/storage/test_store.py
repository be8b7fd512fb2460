"""One contract for every kind of store, checked against MLflow's own repositories."""

import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlflow
import pytest

from mlflow_spark_groups.errors import MissingFileError, StorageError
from mlflow_spark_groups.storage.store import Store

pytestmark = pytest.mark.core

DATA = random.Random(0).randbytes(100_000)


def test_mlflow_reads_what_the_store_wrote_and_the_reverse(place, tmp_path):
    store = Store(place.uri)
    is_ascii_only = place.kind == "proxy" and mlflow.__version__.startswith("3.4.")  # a fault of that server
    name = "shards/e 1+1=2.bin" if is_ascii_only else "shards/é 1+1=2.bin"
    store.put(name, DATA)
    assert Path(place.stock.download_artifacts(name, tmp_path)).read_bytes() == DATA
    (tmp_path / "theirs").write_bytes(DATA[::-1])
    place.stock.log_artifact(str(tmp_path / "theirs"), "deep/down")
    assert store.get("deep/down/theirs") == DATA[::-1]


def test_ranges_are_slices(place):
    store, draw = Store(place.uri), random.Random(1)
    store.put("file", DATA)
    store.put("empty", b"")
    edges = [(0, 1), (0, 0), (0, 10**12), (len(DATA) - 1, 5), (len(DATA), 1), (len(DATA) + 9, 1)]
    for start, length in edges + [(draw.randrange(len(DATA)), draw.randrange(5000)) for _ in range(10)]:
        assert store.read("file", start, length) == DATA[start : start + length]
    assert store.get("empty") == store.read("empty", 0, 8) == b""
    store.put("file", b"replaced")
    assert store.read("file", 2, 100) == b"placed"


@pytest.mark.parametrize("place", ["s3", "gs", "proxy"], indirect=True)
def test_ranges_never_cost_more_than_the_file_once(place):
    store = Store(place.uri)
    store.put("file", DATA)
    place.proxy.requests.clear()
    with ThreadPoolExecutor(4) as pool:  # each a copy, as in the tasks of one job
        blocks = pool.map(lambda at: pickle.loads(pickle.dumps(store)).read("file", at, 10), range(0, 80, 10))
    assert b"".join(blocks) == DATA[:80]
    fetched = sum(request.answered for request in place.proxy.requests)
    assert fetched < (len(DATA) + 2000 if place.kind == "proxy" else 2000)


def test_listing_and_deleting_keep_to_folders(place):
    store, sibling = Store(place.uri), Store(place.uri + "-sibling")
    assert store.list() == store.list("nothing") == {}
    sibling.put("a", b"1")
    for name in ("a", "ab", "b/b", "b/c/d", "bc/d"):
        store.put(name, name.encode())
    assert store.list() == {"a": 1, "ab": 2, "b/b": 3, "b/c/d": 5, "bc/d": 4}
    assert store.list("b") == store.list("b/") == {"b/b": 3, "b/c/d": 5}
    assert store.list("a") == {}
    assert store.children("b") == {"b/b": 3, "b/c": None}
    store.delete(iter(["a", "b/b", "never-there", "bc"]))
    assert list(store.list()) == ["ab", "b/c/d", "bc/d"]
    assert sibling.list() == {"a": 1}


def test_discarding_removes_only_what_is_named(place):
    store = Store(place.uri)
    for name in ("a", "b/b", "b/c/d"):
        store.put(name, b"1")
    assert store.discard([]) == store.discard(iter(["b/b", "b/never-there"])) == set()
    assert list(store.list()) == ["a", "b/c/d"]
    assert store.discard() == set()
    assert store.list() == {}


def test_a_folder_arrives_whole(place, tmp_path):
    files = {f"part-{n % 3}/{n}.tar.gz": DATA[:n] for n in range(20)}
    for name, data in files.items():
        (tmp_path / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "folder" / name).write_bytes(data)
    store = Store(place.uri)
    store.put_folder(tmp_path / "folder")
    assert {name: store.get(name) for name in store.list()} == files
    with pytest.raises(StorageError, match="no-such-folder"):
        store.put_folder(tmp_path / "no-such-folder")


@pytest.mark.parametrize("place", ["s3", "gs"], indirect=True)
def test_a_file_that_needs_several_requests(place, tmp_path):
    data, store = DATA * 700, Store(place.uri)
    store.put("big", data)
    store.download("big", tmp_path / "big")
    assert (tmp_path / "big").read_bytes() == data
    store.delete(["big"])


def test_a_missing_file_is_named(place, tmp_path):
    store = Store(place.uri)
    store.put("folder/there", b"1")
    for call in (
        store.get,
        lambda name: store.read(name, 0, 1),
        lambda name: store.download(name, tmp_path / "x"),
    ):
        with pytest.raises(MissingFileError, match="'folder/absent'.*no such file"):
            call("folder/absent")


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a/../../x", "a/%2e%2e/x", "..\\x", "a//b", ".", "a\0"])
def test_names_cannot_leave_the_folder(name, tmp_path):
    store = Store(tmp_path / "store")
    calls = [store.get, store.list, store.delete_folder, lambda name: store.put(name, b"1")]
    for call in [*calls, lambda name: store.read(name, 0, 1), lambda name: store.delete([name])]:
        with pytest.raises(StorageError, match="does not name a file inside"):
            call(name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "uri", ["models:/name/1", "runs:/1/model", "spark-file://host/x", "s3:///x", "s3://a:b@c/d"]
)
def test_what_is_not_a_folder_is_refused(uri):
    with pytest.raises(StorageError, match="Resolve it|absolute path|bucket's name"):
        Store(uri)


def test_local_spellings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "a:b #1?x=%41"
    for uri in (folder, str(folder), folder.name, folder.as_uri(), f"spark-{folder.as_uri()}"):
        assert Store(uri).local_path == folder
    assert Store("file:relative").local_path == tmp_path / "relative"
    assert Store("s3://bucket/x").local_path is None


def test_settings_travel_and_do_not_stay(place, monkeypatch):
    monkeypatch.setenv("MLFLOW_S3_IGNORE_TLS", "false")
    packed = pickle.dumps(Store(place.uri))
    for name in ("MLFLOW_S3_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "MLFLOW_S3_IGNORE_TLS"):
        monkeypatch.delenv(name, raising=False)
    # Were the settings lost, these would keep the SDKs on loopback.
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", "http://127.0.0.1:1")
    mlflow.set_tracking_uri(None)
    before, store = dict(os.environ), pickle.loads(packed)
    store.put("file", DATA)
    assert store.get("file") == DATA
    assert dict(os.environ) == before
    assert os.environ["AWS_SECRET_ACCESS_KEY"].encode() not in packed


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_encryption_and_the_profile_s_endpoint_and_region_travel(place, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f"[default]\nregion = eu-north-1\nendpoint_url = {place.proxy.url}\n")
    with monkeypatch.context() as driver:
        driver.setattr("boto3.DEFAULT_SESSION", None)
        driver.delenv("MLFLOW_S3_ENDPOINT_URL")
        driver.delenv("AWS_DEFAULT_REGION")
        driver.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        driver.setenv(
            "MLFLOW_S3_UPLOAD_EXTRA_ARGS", '{"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "k7"}'
        )
        packed = pickle.dumps(Store(place.uri))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    place.proxy.rule = lambda request: 200  # the server has no such key
    pickle.loads(packed).put("encrypted", b"1")
    Store(place.uri).put("of-a-later-job", b"1")
    sent, later = (request.headers for request in place.proxy.requests)
    assert sent["x-amz-server-side-encryption-aws-kms-key-id"] == "k7"
    assert "/eu-north-1/s3/" in sent["authorization"]
    assert "x-amz-server-side-encryption" not in later


def test_a_local_store_imports_nothing_heavy(tmp_path):
    script = """if True:
        import pickle, sys
        from mlflow_spark_groups.storage.store import Store
        pickle.loads(pickle.dumps(Store(sys.argv[1]))).put("a", b"1")
        print(*{"mlflow", "boto3", "botocore", "google.auth", "requests", "numpy"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split() == []
