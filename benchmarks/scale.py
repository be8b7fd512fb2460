"""From a thousand groups to ten million, in a process that holds nothing else."""

import gc
import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import psutil

import mlflow_spark_groups as sg
from benchmarks import data, peers
from benchmarks.harness import Row, Timing, agree, once, row
from benchmarks.product import folder_of, train, transform

ROWS, FEATURES = 10, data.names(3)
LIMIT_MB, HEAP = 2048, "1280m"
JOB = "Train, then score, scaler and `Ridge`"
# In a new process, after a first call on another pack has paid for the imports.
_OPEN = """
import gc, json, sys, time, pandas as pd, mlflow_spark_groups as sg
row = pd.DataFrame({"k": [7], **{f"x{i}": [0.5] for i in range(3)}})
sg.load_model(sys.argv[1]).predict(row)
seconds = []
for folder in sys.argv[2:]:
    gc.collect()  # or the imports would be collected inside the timing, and hide it
    start = time.perf_counter()
    sg.load_model(folder).predict(row)
    seconds.append(time.perf_counter() - start)
print(json.dumps(seconds))
"""


@contextmanager
def _peak_memory():
    """The resident megabytes of the largest process of each kind, among this one and all that it started."""
    peaks, done = {"driver": 0, "largest Python worker": 0, "JVM": 0}, threading.Event()

    def watch():
        driver = psutil.Process()
        while True:
            for process in (driver, *driver.children(recursive=True)):
                with suppress(psutil.Error):
                    is_jvm = process.name() == "java"
                    kind = "driver" if process is driver else "JVM" if is_jvm else "largest Python worker"
                    peaks[kind] = max(peaks[kind], process.memory_info().rss / 2**20)
            if done.wait(0.2):
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def _rows(bench, groups):
    """Not cached, which would take more memory than the job. Each pass over them generates them."""
    return data.even(bench.spark, groups, groups * ROWS, len(FEATURES))


def _ours(bench, groups):
    info = train(df := _rows(bench, groups), data.linear(), features=FEATURES)
    return info, transform(info.model_uri, df)


def _tuned(bench, groups):
    files = peers.tuned_train(df := _rows(bench, groups), data.linear(), FEATURES, bench.path("tuned"))
    return data.checksum(peers.tuned_score(df, FEATURES, files))


def _shape(groups):
    return data.shape(groups, ROWS, len(FEATURES))


def _opening(bench, *timings):
    """The first pack is the warm-up."""
    command = [sys.executable, "-c", _OPEN, *(folder_of(timing.result[0]) for timing in timings)]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(bench.size(5, 1))]
    return [Timing(list(samples)) for samples in zip(*runs, strict=True)]


def _growing(bench):
    sizes = bench.size((1000, 10_000, 100_000, 1_000_000, 10_000_000), (10, 20, 20, 200, 2000))
    fewest, compared, tenth, million, most = sizes
    small = once(lambda: _ours(bench, fewest))
    times = bench.race(
        {"ours": lambda: _ours(bench, compared), "tuned": lambda: _tuned(bench, compared)},
        [lambda: _tuned(bench, fewest)],
    )
    agree(times["ours"].result[1], times["tuned"].result)
    before = tenth, times["ours"] if bench.quick else once(lambda: _ours(bench, tenth))
    for groups in (million, most):
        gc.collect()
        with _peak_memory() as peaks:
            ours = once(lambda groups=groups: _ours(bench, groups))
        assert len(sg.load_model(ours.result[0].model_uri)) == groups
        yield row(JOB, f"ours at {before[0]:,}", ours, before[1], 1 / 12, _shape(groups))
        for kind, peak in peaks.items():
            yield Row(f"Peak memory, {kind}", "the limit", peak, LIMIT_MB, 1, "MB", _shape(groups))
        if groups == million:
            rates = ours.per(groups), times["tuned"].per(compared)
            yield row(f"{JOB}: per group", f"tuned at {compared:,}", *rates, 10, _shape(groups))
            opened = _opening(bench, times["ours"], ours, small)
            yield row("Open a pack, score one key", f"ours at {fewest:,}", *opened, 1 / 3, _shape(groups))
        before = groups, ours


def run(bench):
    yield from bench.apart(_growing, HEAP)
