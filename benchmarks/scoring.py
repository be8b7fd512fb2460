"""Scoring forests on Spark, and retraining them."""

import os

from pyspark.sql import functions as F

import mlflow_spark_groups as sg
from benchmarks import data, peers
from benchmarks.harness import agree, once, row
from benchmarks.training import FEATURES, train

INPUTS = ["k", *FEATURES]


def _transform(uri, df):
    return lambda: data.checksum(sg.load_model(uri).transform(df))


def _spark_udf(uri, df):
    return lambda: data.checksum(peers.with_spark_udf(df, uri, INPUTS))


def _tuned(folder, df):
    return lambda: data.checksum(peers.tuned_score(df, FEATURES, folder))


def run(bench):
    groups = bench.size(2000, 40)
    many = bench.size(2_000_000, 20_000)
    few = bench.size(100_000, 2000)
    uri = train(data.rows(bench.spark, groups, groups * 200), data.forest()).model_uri
    model = sg.load_model(uri)
    files = peers.tuned_files(bench.spark, model, bench.path("tuned"))
    floor = peers.save_pyfunc(peers.Zeros(), FEATURES, bench.path("floor"))
    by_hand = peers.DictOfModels({key: peers.without_names(own) for key, own in model.items()}, FEATURES)
    by_hand = peers.save_pyfunc(by_hand, FEATURES, bench.path("dict"))
    jobs = {
        "transform": (_transform, uri),
        "spark_udf": (_spark_udf, uri),
        "tuned": (_tuned, files),
        "floor": (_spark_udf, floor),
    }

    df = data.rows(bench.spark, groups, many, seed=1)
    times = bench.race({name: make(source, df) for name, (make, source) in jobs.items()})
    agree([times["transform"].result, times["spark_udf"].result], [times["tuned"].result] * 2)
    job = f"Score {many:,} rows, {groups:,} forests"
    yield row(f"{job}, spark_udf", "floor", times["spark_udf"], times["floor"], 1 / 1.25)
    yield row(f"{job}, transform", "tuned", times["transform"], times["tuned"], 2)

    df = data.rows(bench.spark, groups, few, seed=2)
    times = bench.race(
        {name: make(source, df) for name, (make, source) in (jobs | {"dict": (_spark_udf, by_hand)}).items()}
    )
    agree(times["spark_udf"].result, times["dict"].result)
    small = f"Score {few:,} rows, {groups:,} forests"
    yield row(f"{small}, spark_udf", "dict pyfunc", times["spark_udf"], times["dict"])
    yield row(f"{small}, spark_udf", "floor", times["spark_udf"], times["floor"])
    yield row(f"{small}, transform", "tuned", times["transform"], times["tuned"])

    cold = {}
    for name, (make, source) in jobs.items():
        bench.restart()
        cold[name] = once(make(source, data.rows(bench.spark, groups, many, seed=1)))
    yield row(f"{job}, spark_udf, cold", "floor", cold["spark_udf"], cold["floor"])
    yield row(f"{job}, transform, cold", "tuned", cold["transform"], cold["tuned"])
    yield from _many_forests(bench, 10 * groups, many)


def _many_forests(bench, groups, count):
    df = data.rows(bench.spark, groups, groups * 200)
    anew = once(lambda: train(df, data.forest()))
    uri = anew.result.model_uri
    changed = data.held(
        df.withColumn("y", F.when(F.col("k") % 100 == 0, F.col("y") + 1).otherwise(F.col("y")))
    )
    again = bench.race({"": lambda: train(changed, data.forest(), base=uri)})[""]
    assert (sg.load_model(again.result.model_uri).groups.origin == "fitted").sum() == groups // 100
    yield row(f"Retrain 1% of {groups:,} forests with base=", "training anew", again, anew, 5)

    files = peers.tuned_files(bench.spark, sg.load_model(uri), bench.path("tuned"))
    df = data.rows(bench.spark, groups, count, seed=1)
    times = bench.race({"ours": _transform(uri, df), "tuned": _tuned(files, df)})
    agree(times["ours"].result, times["tuned"].result)
    job = f"Score {count:,} rows, {groups:,} forests, transform"
    yield row(job, "tuned", times["ours"], times["tuned"], 5)

    # Such a forest takes about 15 kB of memory in compiled form.
    os.environ["MLFLOW_SPARK_GROUPS_MEMORY_MB"] = str(max(1, groups * 15 // 10 // 1024))
    try:
        cramped = bench.race({"": _transform(uri, df)})[""]
    finally:
        del os.environ["MLFLOW_SPARK_GROUPS_MEMORY_MB"]
    agree(cramped.result, times["tuned"].result)
    yield row(f"{job}, pack ten times the cache", "tuned", cramped, times["tuned"])
