"""Timing, memory, agreement and the rows of the result."""

import os
import statistics
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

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
CORES = os.cpu_count()
TASKS = 2 * CORES  # the explicit partition count of the data and of every peer
# Seconds. A long job is timed once after its warm-up; a very long one's warm-up is its timing.
LONG, VERY_LONG = 6, 20


@dataclass
class Row:
    """``ratio`` is peer / ours, so higher is better. ``target`` is the least ratio that will do."""

    job: str
    peer: str
    ours: float
    theirs: float
    target: float | None = None
    unit: str = "s"
    memory: float | None = None  # MB: the largest Python process while the product ran
    peer_memory: float | None = None

    @property
    def ratio(self):
        return self.theirs / self.ours

    @property
    def verdict(self):
        return "" if self.target is None else "met" if self.ratio >= self.target else "MISSED"


@dataclass
class Timing:
    seconds: float
    result: object
    memory: float


def _python_processes():
    found = [psutil.Process()]
    for child in found[0].children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if "python" in child.name() else []
    return found


def once(job):
    """Run a job, and watch the resident memory of this process and of Spark's workers."""
    peak, done = [0], threading.Event()

    def watch():
        while True:
            for process in _python_processes():
                with suppress(psutil.Error):
                    peak[0] = max(peak[0], process.memory_info().rss)
            if done.wait(0.5):
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    start = time.perf_counter()
    try:
        result = job()
        seconds = time.perf_counter() - start
    finally:
        done.set()
        watcher.join()
    return Timing(seconds, result, peak[0] / 2**20)


def race(jobs, repeats=3):
    """Median timings of named jobs, taken in turns after a warm-up. Longer jobs are repeated less."""
    first = {name: once(job) for name, job in jobs.items()}
    runs = {name: [] for name, timing in first.items() if timing.seconds < VERY_LONG}
    for turn in range(repeats):
        for name, own in runs.items():
            if not turn or own[0].seconds < LONG:
                own.append(once(jobs[name]))
    medians = {
        name: Timing(statistics.median(t.seconds for t in own), own[-1].result, max(t.memory for t in own))
        for name, own in runs.items()
    }
    return first | medians


def per_call(job, calls):
    """For jobs too short to time singly: the mean over a list of arguments."""

    def run():
        return [job(argument) for argument in calls]

    timing = race({"": run})[""]
    return Timing(timing.seconds / len(calls), timing.result, timing.memory)


def row(job, peer, ours, theirs, target=None):
    return Row(job, peer, ours.seconds, theirs.seconds, target, "s", ours.memory, theirs.memory)


def agree(ours, theirs, tolerance=1e-9):
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def folder_size(folder):
    """Files and bytes."""
    sizes = [path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()]
    return len(sizes), sum(sizes)


class Bench:
    """What sections share: a scratch folder, a Spark session and the size of the run."""

    def __init__(self, folder, quick):
        self.folder, self.quick = Path(folder), quick
        self.curve = {}  # series -> [(groups, seconds)], for the plot
        self._spark, self._names = None, 0

    def size(self, full, quick):
        return quick if self.quick else full

    def race(self, jobs):
        return race(jobs, self.size(3, 1))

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
                .config("spark.driver.memory", "8g")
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
