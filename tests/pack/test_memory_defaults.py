"""The defaults of MEMORY_MB and GROUP_MB follow what the process may use."""

import subprocess
import sys

import pytest

from mlflow_spark_groups.pack import cache, process_memory

GIB, NO_LIMIT_V1 = 1 << 30, 9223372036854771712


@pytest.fixture(autouse=True)
def cgroups(monkeypatch, tmp_path):
    monkeypatch.setattr(process_memory, "MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(process_memory, "CGROUPS", tmp_path)

    def write(memberships, files):
        for name, text in {"cgroup": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("memberships", "files", "megabytes"),
    [
        ("0::/", {"memory.max": GIB}, 256),
        ("0::/", {"memory.max": "max"}, 1024),
        ("0::/", {"memory.max": 64 * GIB}, 1024),
        ("0::/pod/worker", {"pod/memory.max": 2 * GIB, "pod/worker/memory.max": "max"}, 512),
        ("0::/pod/worker", {"pod/memory.max": 2 * GIB, "pod/worker/memory.max": GIB}, 256),
        ("5:cpu:/\n4:memory:/yarn/1\n0::/", {"memory/yarn/1/memory.limit_in_bytes": 2 * GIB}, 512),
        ("4:memory:/docker/name-on-the-host", {"memory/memory.limit_in_bytes": GIB}, 256),
        ("4:memory:/", {"memory/memory.limit_in_bytes": NO_LIMIT_V1}, 1024),
    ],
)
def test_control_groups(cgroups, memberships, files, megabytes):
    cgroups(memberships, files)
    assert cache.memory_limit() == cache.megabytes("GROUP", 1024) == megabytes << 20
    assert cache.megabytes("CACHE", 4096) == 4 * GIB  # which is on disk


def test_a_setting_wins_over_the_limit(cgroups, monkeypatch):
    cgroups("0::/", {"memory.max": GIB})
    monkeypatch.setenv("MLFLOW_SPARK_GROUPS_MEMORY_MB", "700")
    assert cache.memory_limit() == 700 << 20


@pytest.mark.parametrize(
    ("name", "value", "in_udf"),
    [
        ("DATABRICKS_RUNTIME_VERSION", "client.2.5", 256),
        ("DATABRICKS_ENV_VERSION", "4", 256),
        ("DATABRICKS_RUNTIME_VERSION", "16.4", 1024),
    ],
)
def test_only_a_serverless_udf_has_one_gigabyte(monkeypatch, name, value, in_udf):
    from pyspark import TaskContext

    monkeypatch.setenv(name, value)
    assert cache.memory_limit() == GIB
    monkeypatch.setattr(TaskContext, "_taskContext", object())
    assert cache.memory_limit() == in_udf << 20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
def test_the_limit_that_spark_sets_for_pyspark_memory():
    script = (
        "from mlflow_spark_groups.pack import cache; import resource; cache.memory_limit();"
        "resource.setrlimit(resource.RLIMIT_AS, (2000 << 20,) * 2); print(cache.memory_limit() >> 20)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "500"
