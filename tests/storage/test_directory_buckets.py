"""S3 Express One Zone, as moto behind a proxy that applies the rules of a directory bucket."""

import base64
import os
import pickle
import random
import zlib
from urllib.parse import parse_qs, urlsplit

import pytest
import requests

from mlflow_spark_groups.errors import StorageError
from mlflow_spark_groups.storage.store import Store
from tests.support.proxy import fault_proxy

pytestmark = [
    pytest.mark.core,
    pytest.mark.skipif("TEST_SEAWEEDFS" in os.environ, reason="SeaweedFS would refuse the session's keys"),
]

BUCKET = "models--use1-az4--x-s3"
DATA = random.Random(0).randbytes(100_000)
SESSION = b"""<CreateSessionResult><Credentials>
<AccessKeyId>session-id</AccessKeyId><SecretAccessKey>session-key</SecretAccessKey>
<SessionToken>session-token</SessionToken><Expiration>2100-01-01T00:00:00Z</Expiration>
</Credentials></CreateSessionResult>"""


def directory_bucket(request):
    query = parse_qs(urlsplit(request.path).query, keep_blank_values=True)
    if "session" in query:
        return 200, [], SESSION
    if request.headers.get("x-amz-s3session-token") != "session-token":
        return 403
    if "content-md5" in request.headers:
        return 501
    if not query.get("prefix", ["/"])[0].endswith("/"):
        return 400
    if request.method == "PUT" and (claimed := request.headers.get("x-amz-checksum-crc32")):
        return None if base64.b64decode(claimed) == zlib.crc32(request.body).to_bytes(4) else 400
    return None


@pytest.fixture
def proxy(s3_endpoint, monkeypatch):
    requests.put(f"{s3_endpoint}/{BUCKET}", timeout=60).raise_for_status()
    with fault_proxy(s3_endpoint) as proxy:
        proxy.rule = directory_bucket
        monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.mark.parametrize("copies", [1, 700], ids=["one request", "several parts"])
def test_files_are_written_read_listed_and_deleted(proxy, copies):
    store = pickle.loads(pickle.dumps(Store(f"s3://{BUCKET}/{copies}")))  # as an executor has it
    store.put("shards/file", DATA * copies)
    assert store.list("shards") == {"shards/file": len(DATA) * copies}
    assert store.read("shards/file", 7, 900) == DATA[7:907]
    assert store.get("shards/file") == DATA * copies
    assert store.discard() == set()


def test_bytes_altered_on_the_way_are_not_stored(proxy):
    def alter(request):
        request.body = request.body[::-1]
        return directory_bucket(request)

    proxy.rule = alter
    store = Store(f"s3://{BUCKET}/altered")
    with pytest.raises(StorageError, match="Could not write 'file'.*400"):
        store.put("file", DATA)
    assert store.list() == {}
