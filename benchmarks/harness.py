"""Timing, agreement and the rows of the result."""

import gc
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import joblib
import numpy as np

LOOPBACK = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "SPARK_LOCAL_IP": "127.0.0.1",
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
}
QUIET = {"MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false", "PYTHONWARNINGS": "ignore"}
COMPILE = "MLFLOW_SPARK_GROUPS_COMPILE"
CORES = joblib.cpu_count()
TASKS = 2 * CORES  # the explicit partition count of the data and of every peer
SAMPLES, ENOUGH_SECONDS = 3, 3  # a job is timed until it has that many samples, or they add up to that long


@dataclass
class Row:
    """``ratio`` is peer / ours, so higher is better. ``target`` is the least ratio that will do."""

    job: str
    peer: str = ""
    ours: float | None = None
    theirs: float | None = None
    target: float | None = None
    unit: str = "s"
    shape: str = ""
    our_samples: list[float] = field(default_factory=list)
    their_samples: list[float] = field(default_factory=list)
    error: str | None = None

    @property
    def ratio(self):
        return self.theirs / self.ours

    @property
    def verdict(self):
        return "" if self.target is None else "met" if self.ratio >= self.target else "MISSED"


@dataclass
class Timing:
    samples: list[float]
    result: object = None

    @property
    def seconds(self):
        return statistics.median(self.samples)

    def per(self, count):
        return Timing([seconds / count for seconds in self.samples], self.result)


def once(job):
    start = time.perf_counter()
    result = job()
    return Timing([time.perf_counter() - start], result)


def row(job, peer, ours, theirs, target=None, shape=""):
    return Row(job, peer, ours.seconds, theirs.seconds, target, "s", shape, ours.samples, theirs.samples)


def attempt(job, rows, *arguments, **options):
    """The rows that ``rows(...)`` yields. An error becomes a last row, so that the run can go on."""
    try:
        yield from rows(*arguments, **options)
    except Exception as error:
        traceback.print_exc()
        yield Row(job, error=f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")


def agree(ours, theirs, tolerance=1e-9):
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max(), equal_nan=False)


def folder_size(folder):
    """Files and bytes."""
    sizes = [path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()]
    return len(sizes), sum(sizes)


class Bench:
    """What sections share: a scratch folder, a Spark session and the size of the run."""

    def __init__(self, folder, quick, heap):
        self.folder, self.quick, self.heap = Path(folder), quick, heap
        self._spark, self._names = None, 0

    def size(self, full, quick):
        return quick if self.quick else full

    def race(self, jobs, warm_ups=None):
        """Timings of named jobs, taken in turns. Each is run once before, unless ``warm_ups`` are given."""
        if not self.quick:
            for job in jobs.values() if warm_ups is None else warm_ups:
                job()
        times = {name: Timing([]) for name in jobs}
        for _ in range(self.size(SAMPLES, 1)):
            for name, job in jobs.items():
                if sum(times[name].samples) < ENOUGH_SECONDS:
                    timing = once(job)
                    times[name] = Timing(times[name].samples + timing.samples, timing.result)
        return times

    def per_call(self, job, arguments):
        """For a job too short to time singly: its mean over a list of arguments."""
        return self.race({"": lambda: [job(argument) for argument in arguments]})[""].per(len(arguments))

    def apart(self, rows, heap="4g", **environment):
        """What ``rows(bench)`` yields in a new process, with its own JVM. A quick run has no time for that."""
        if self.quick:
            return rows(self)
        self.restart()
        with (
            patch.dict(os.environ, environment),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            os.environ.pop(COMPILE, None)  # it decides for itself when to compile
            return process.submit(_apart, rows, heap).result()

    def path(self, name):
        """A new path in the scratch folder."""
        self._names += 1
        return self.folder / f"{name}-{self._names}"

    @property
    def spark(self):
        if self._spark is None:
            from pyspark.sql import SparkSession

            os.environ["PYSPARK_PYTHON"] = sys.executable
            self._spark = (
                SparkSession.builder.master(f"local[{CORES}]")
                .config("spark.driver.memory", self.heap)
                .config("spark.ui.enabled", "false")
                .config("spark.ui.showConsoleProgress", "false")
                .config("spark.sql.shuffle.partitions", TASKS)
                .config("spark.sql.warehouse.dir", str(self.folder / "warehouse"))
                .getOrCreate()
            )
            self._spark.sparkContext.setLogLevel("ERROR")
        return self._spark

    def restart(self):
        """New Python workers, in the same JVM."""
        if self._spark is not None:
            self._spark.stop()
            self._spark = None

    def clear(self):
        """Drop what a section held, so that the next one does not pay for it."""
        if self._spark is not None:
            self._spark.catalog.clearCache()
        gc.collect()


@contextmanager
def opened(quick, heap="8g"):
    """A `Bench`, with MLflow logging to its folder."""
    warnings.simplefilter("ignore")
    import mlflow

    warnings.showwarning = lambda *_: None  # MLflow shows some whatever the filters say
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="benchmarks-") as folder:
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        mlflow.set_experiment(experiment_id=mlflow.create_experiment("benchmarks", f"{folder}/artifacts"))
        bench = Bench(folder, quick, heap)
        try:
            yield bench
        finally:
            bench.restart()


def _apart(rows, heap):
    with opened(False, heap) as bench:
        return list(attempt(rows.__module__.rpartition(".")[2], rows, bench))
