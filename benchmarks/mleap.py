"""A bundle against MLeap's JVM runtime."""

import sys

from pyspark.ml import PipelineModel
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.regression import RandomForestRegressor

import mlflow_spark_groups as sg
from benchmarks import data, harness
from benchmarks.harness import row
from tests.support import mleap_jvm

FEATURES = data.names()


def assembler():
    return VectorAssembler(inputCols=FEATURES, outputCol="features")


def run(bench):
    """Both sides get their rows in memory, in their own form, and use one thread."""
    try:
        mleap_jvm.jars()
    except mleap_jvm.Unavailable as error:
        print(f"No row for MLeap's JVM runtime: {error}.", file=sys.stderr)
        return
    count, path = bench.size(100_000, 2_000), bench.path("bundle") / "forest.zip"
    df = data.rows(bench.spark, 1, count)
    forest = RandomForestRegressor(labelCol="y", numTrees=20, maxDepth=5, seed=0)
    model = PipelineModel([assembler(), forest.fit(assembler().transform(df))])
    sg.export_mleap(model, path, data=df.limit(100))
    rows, bundle = df.select(FEATURES).toPandas(), sg.load_mleap(path)
    with mleap_jvm.Runtime() as runtime:
        transformer, frame = runtime.load(path), runtime.frame(rows)
        jobs = {"ours": lambda: bundle.predict(rows), "jvm": lambda: transformer.transform(frame).get()}
        for _ in range(bench.size(10, 1)):  # until the JVM has compiled its hot code
            jobs["jvm"]()
        times = bench.race(jobs)
        harness.agree(times["ours"].result, runtime.to_pandas(times["jvm"].result, ["prediction"]).prediction)
    shape = f"{count:,} rows, {len(FEATURES)} features"
    yield row(
        "Score a bundle of 20 trees of depth 5", "MLeap's JVM runtime", times["ours"], times["jvm"], 5, shape
    )
