"""From a thousand groups to a million."""

import json
import statistics
import subprocess
import sys

import mlflow

import mlflow_spark_groups as sg
from benchmarks import data, peers
from benchmarks.harness import Row, Timing, agree, once, row
from benchmarks.training import FEATURES, train

ROWS = 20
# In a new process, after a first call on another pack has paid for the imports.
_OPEN = """
import gc, json, sys, time, pandas as pd, mlflow_spark_groups as sg
row = pd.DataFrame({"k": [7], **{f"x{i}": [0.5] for i in range(8)}})
sg.load_model(sys.argv[1]).predict(row)
gc.collect()  # or the imports would be collected inside the timing, and hide it
start = time.perf_counter()
sg.load_model(sys.argv[2]).predict(row)
print(json.dumps(time.perf_counter() - start))
"""


def _ours(df):
    info = train(df, data.linear())
    return info, data.checksum(sg.load_model(info.model_uri).transform(df))


def _tuned(bench, df):
    return data.checksum(
        peers.tuned_score(df, FEATURES, peers.tuned_train(df, data.linear(), FEATURES, bench.path("tuned")))
    )


def _open_and_score(bench, warm_up, timing):
    folders = [mlflow.get_logged_model(own.result[0].model_id).artifact_location for own in (warm_up, timing)]
    runs = [
        subprocess.run([sys.executable, "-c", _OPEN, *folders], check=True, capture_output=True)
        for _ in range(bench.size(5, 1))
    ]
    return statistics.median(json.loads(own.stdout) for own in runs)


def run(bench):
    sizes = bench.size((1000, 10_000, 100_000, 1_000_000), (20, 100, 200, 2000))
    ours, tuned = {}, {}
    for groups in sizes:
        df = data.rows(bench.spark, groups, groups * ROWS)
        if groups in sizes[:2]:
            times = bench.race({"ours": lambda df=df: _ours(df), "tuned": lambda df=df: _tuned(bench, df)})
            ours[groups], tuned[groups] = times["ours"], times["tuned"]
            agree(ours[groups].result[1], tuned[groups].result)
        else:
            ours[groups] = once(lambda df=df: _ours(df))
        df.unpersist()
    bench.curve = {
        name: [(n, t.seconds) for n, t in own.items()]
        for name, own in (("mlflow-spark-groups", ours), ("tuned", tuned))
    }
    fewest, measured, tenth, most = sizes
    job = f"Train, then score, {most:,} linear groups"
    rates = [
        Timing(own.seconds / n, None, own.memory)
        for own, n in ((ours[most], most), (tuned[measured], measured))
    ]
    yield row(f"{job}: time per group", f"tuned at {measured:,}", *rates, 10)
    yield row(job, f"ours at {tenth:,}", ours[most], ours[tenth], 1 / 12)
    yield Row(f"{job}: largest Python process", "the limit", ours[most].memory, 2048, 1, "MB")
    opened = [_open_and_score(bench, ours[measured], ours[groups]) for groups in (most, fewest)]
    yield Row(f"Open {most:,} groups and score one key", f"ours at {fewest:,}", *opened, 1 / 3)
    tables = [once(lambda n=n: len(sg.load_model(ours[n].result[0].model_uri).groups)) for n in (most, tenth)]
    yield row(f"Read the groups table of {most:,}", f"ours at {tenth:,}", *tables)
