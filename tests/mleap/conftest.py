import pytest

from tests.support import mleap_jvm


@pytest.fixture(scope="session")
def runtime():
    mleap_jvm.jars_or_skip()
    with mleap_jvm.Runtime("-XX:TieredStopAtLevel=1") as started:
        yield started
