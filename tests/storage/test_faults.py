"""A transfer that meets a fault ends complete, or in an error that leaves the old file and hides secrets."""

import json
import os
import resource
import threading
import traceback

import mlflow
import pytest

from mlflow_spark_groups.errors import AccessError, MissingFileError, StorageError
from mlflow_spark_groups.storage.store import Store
from tests.support.processes import free_ports
from tests.support.proxy import first

pytestmark = pytest.mark.core

DATA = bytes(range(256)) * 400
remote = pytest.mark.parametrize("place", ["s3", "gs", "proxy"], indirect=True)


def uploading(request):
    return request.method in ("PUT", "POST")


def downloading(request):
    return request.method == "GET" and request.path.partition("?")[0].endswith("file")


@remote
@pytest.mark.parametrize("verdict", [503, "drop", "cut"])
def test_passing_faults_are_outlasted(place, verdict):
    store = Store(place.uri)
    place.proxy.rule = first(1, verdict, uploading)
    store.put("file", DATA)
    for read, expected in [
        (lambda: store.get("file"), DATA),
        (lambda: store.read("file", 7, 900), DATA[7:907]),
    ]:
        place.proxy.rule = first(1, verdict, downloading)
        place.proxy.requests.clear()
        assert read() == expected
        assert sum(map(downloading, place.proxy.requests)) == 2


@remote
@pytest.mark.parametrize(("verdict", "kind"), [(503, StorageError), (403, AccessError), (401, AccessError)])
def test_lasting_faults_leave_the_old_file(place, verdict, kind, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    monkeypatch.setenv("MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT", "1")
    Store(place.uri).put("file", b"old")
    place.proxy.rule = lambda request: verdict if uploading(request) else None
    place.proxy.requests.clear()
    with pytest.raises(StorageError, match=f"Could not write 'file' in {place.uri}.*{verdict}") as caught:
        Store(place.uri).put("file", DATA)
    assert type(caught.value) is kind
    if kind is AccessError:
        assert sum(map(uploading, place.proxy.requests)) == 1
    monkeypatch.delenv("MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT")
    assert Store(place.uri).get("file") == b"old"


@remote
def test_discarding_tells_what_remains_and_never_raises(place):
    store = Store(place.uri)
    for name in ("a/file", "b/file", "other"):
        store.put(name, b"1")
    place.proxy.rule = lambda request: 403 if request.method == "DELETE" else None
    assert store.discard(["a/file", "b/file", "absent"]) == {"a/file", "b/file"}
    assert store.discard() == {"a/file", "b/file", "other"}
    place.proxy.rule = lambda request: 403  # not even a listing
    assert store.discard(["a/file", "absent"]) == {"a/file", "absent"}
    assert store.discard() == {"."}


@pytest.mark.parametrize("place", ["s3", "gs"], indirect=True)
def test_bytes_altered_on_the_way_are_not_stored(place, monkeypatch):
    if place.kind == "s3" and not os.environ.get("TEST_SEAWEEDFS"):
        pytest.skip("moto does not compare checksums")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")

    def flip(request):
        request.body = request.body.replace(b"\x01\x02\x03", b"\x01\x00\x03")

    store = Store(place.uri)
    store.put("file", b"old")
    place.proxy.rule = flip
    with pytest.raises(StorageError, match="Could not write 'file'"):
        store.put("file", DATA)
    assert store.get("file") == b"old"


@pytest.mark.parametrize("place", ["proxy"], indirect=True)
def test_an_upload_that_was_acknowledged_and_lost_is_noticed(place):
    place.proxy.rule = lambda request: 200 if uploading(request) else None
    with pytest.raises(StorageError, match=f"none of {len(DATA)} bytes arrived"):
        Store(place.uri).put("file", DATA)


@remote
def test_a_folder_s_files_are_in_flight_together(place, tmp_path):
    together = threading.Barrier(4, timeout=60)
    for name in "abcd":
        (tmp_path / name).write_text(name)

    def meet(request):
        if uploading(request):
            together.wait()

    place.proxy.rule = meet
    Store(place.uri).put_folder(tmp_path)
    assert list(Store(place.uri).list()) == list("abcd")


@pytest.mark.parametrize("place", ["s3", "gs"], indirect=True)
def test_a_missing_bucket_is_not_an_empty_folder(place):
    store = Store(f"{place.kind}://no-such-bucket/folder")
    calls = [store.list]
    if not (place.kind == "s3" and os.environ.get("TEST_SEAWEEDFS")):  # which makes buckets on upload
        calls.append(lambda: store.put("file", DATA))
    for call in calls:
        with pytest.raises(StorageError, match="no-such-bucket.*Create the bucket") as caught:
            call()
        assert not isinstance(caught.value, MissingFileError | AccessError)


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_no_credentials_means_no_request(place, monkeypatch, tmp_path):
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(AccessError, match="Unable to locate credentials"):
        Store(place.uri).put("file", DATA)
    assert place.proxy.requests == []


@pytest.mark.parametrize(
    "uri", ["s3://bucket/x", "gs://bucket/x", "{url}/api/2.0/mlflow-artifacts/artifacts/x"]
)
def test_a_server_out_of_reach_is_an_access_error(uri, monkeypatch):
    url = f"http://127.0.0.1:{free_ports(1)[0]}"
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", url)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("MLFLOW_ARTIFACT_UPLOAD_DOWNLOAD_TIMEOUT", "1")
    with pytest.raises(AccessError, match="can connect to it"):
        Store(uri.format(url=url)).put("file", DATA)


def test_a_write_that_fails_halfway_leaves_the_old_file_and_no_draft(tmp_path):
    store, limits = Store(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    store.put("file", b"old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(DATA) // 2, limits[1]))
    try:
        with pytest.raises(StorageError, match="File too large"):
            store.put("file", DATA)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def everything_said(store, caplog):
    with pytest.raises(StorageError) as caught:
        store.put("file", DATA)
    assert caught.value.__context__ is None
    return "".join([*traceback.format_exception(caught.value), str(store), repr(store), caplog.text])


@pytest.mark.parametrize("place", ["proxy"], indirect=True)
@pytest.mark.parametrize("verdict", [403, 503, "drop"])
def test_a_password_in_a_uri_is_used_and_never_shown(place, verdict, caplog):
    url = place.proxy.url.replace("//", "//ann:open%40sesame@")
    mlflow.set_tracking_uri(url)
    place.proxy.rule = lambda request: verdict if uploading(request) else None
    for uri in (place.uri, f"{url}/api/2.0/mlflow-artifacts/artifacts/x"):
        assert "sesame" not in everything_said(Store(uri), caplog)
        assert place.proxy.requests[-1].headers["authorization"] == "Basic YW5uOm9wZW5Ac2VzYW1l"


@pytest.mark.parametrize("place", ["proxy"], indirect=True)
def test_a_token_with_a_stray_newline_is_not_quoted(place, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "open-sesame\n")
    assert "sesame" not in everything_said(Store(place.uri), caplog)


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_a_customer_key_goes_with_reads_and_is_never_shown(place, monkeypatch, caplog):
    key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "sesame".ljust(32, "!")}
    monkeypatch.setenv("MLFLOW_S3_UPLOAD_EXTRA_ARGS", json.dumps(key | {"StorageClass": "STANDARD"}))
    store = Store(place.uri)
    store.put("file", DATA)
    assert store.read("file", 1, 2) == DATA[1:3]
    assert all("x-amz-server-side-encryption-customer-key" in sent.headers for sent in place.proxy.requests)
    place.proxy.rule = lambda request: 403
    assert "sesame" not in everything_said(store, caplog)
