"""When the kernels are compiled, and by whom."""

import fcntl
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mlflow_spark_groups import bootstrap
from mlflow_spark_groups.compiled import kernels
from mlflow_spark_groups.errors import InputError

SMALL_JOB = """
import sys
import mlflow, mlflow_spark_groups as sg
from sklearn.ensemble import RandomForestRegressor
from tests.support.data import assert_close, predict_each, sales

mlflow.set_tracking_uri(sys.argv[1])
mlflow.set_experiment(experiment_id=sys.argv[2])
df = sales()
info = sg.train(df, RandomForestRegressor(5), group_by="store", target="sales", features=["price", "promo"])
model = sg.load_model(info.model_uri)
assert model.groups.not_compiled.isna().all()
assert_close(model.predict(df), predict_each(dict(model.items()), df))
assert "numba" not in sys.modules
"""
READS_THE_CACHE = """
import os
from mlflow_spark_groups.compiled import kernels

assert kernels.__file__.startswith(os.getcwd())
for kernel in kernels.compiled():
    assert kernel.stats.cache_hits and not kernel.stats.cache_misses
"""


def test_a_small_job_does_not_import_numba(experiment, tracking_uri, tmp_path):
    settings = {kernels.SETTING: "auto", "NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    command = [sys.executable, "-c", SMALL_JOB, tracking_uri, experiment.experiment_id]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | settings, check=True)


def test_a_copy_of_the_package_elsewhere_does_not_compile_again(tmp_path):
    kernels.compiled()
    package = bootstrap.package_folder()
    leave_out = shutil.ignore_patterns("__pycache__")
    shutil.copytree(package, tmp_path / package.name, copy_function=shutil.copy, ignore=leave_out)
    subprocess.run([sys.executable, "-c", READS_THE_CACHE], cwd=tmp_path, check=True)


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """As on a machine with no cache. Building gives the kernels that this process has already."""
    from mlflow_spark_groups.compiled import machine_code

    built = kernels.compiled()
    monkeypatch.setenv(kernels.SETTING, "auto")
    monkeypatch.setattr(machine_code, "build", lambda anchor: built)
    monkeypatch.setattr(kernels, "_folder", lambda: tmp_path)
    monkeypatch.setattr(kernels._Process, "compiled", None)
    monkeypatch.setattr(kernels._Process, "uncompiled_seconds", 0.0)
    return built


def test_work_adds_up_and_a_cache_lowers_the_bar(new_process):
    assert kernels.for_work(1) is kernels.UNCOMPILED
    kernels._Process.uncompiled_seconds = 2.5
    assert kernels.for_work(1) == new_process
    kernels._Process.compiled, kernels._Process.uncompiled_seconds = None, 0.0
    assert kernels.for_work(0.1) is kernels.UNCOMPILED
    assert kernels.for_work(1) == new_process
    assert kernels.for_work(0) == new_process


def test_only_large_work_waits_for_the_process_that_compiles(new_process, tmp_path):
    kernels._Process.uncompiled_seconds = 100.0
    with ThreadPoolExecutor(1) as pool, (tmp_path / "kernels.py").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert kernels.for_work(1) is kernels.UNCOMPILED
        large = pool.submit(kernels.for_work, 60)
        with pytest.raises(TimeoutError):
            large.result(0.1)
    assert large.result() == new_process


def test_the_setting(new_process, monkeypatch):
    monkeypatch.setenv(kernels.SETTING, "yes")
    with pytest.raises(InputError, match="COMPILE is 'yes'. Set it to 'auto' or 'always'"):
        kernels.for_work(0)
    monkeypatch.setenv(kernels.SETTING, "always")
    assert kernels.for_work(0) == new_process
