"""A bundle against MLeap's JVM runtime, and a pack of Spark ML forests against MLlib's own files."""

import sys
from urllib.parse import urlsplit

import mlflow
from pyspark.ml import PipelineModel
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.regression import RandomForestRegressionModel, RandomForestRegressor

import mlflow_spark_groups as sg
from benchmarks import data, harness
from benchmarks.harness import Row, row
from tests.support import mleap_jvm

FEATURES = data.names()


def assembler():
    return VectorAssembler(inputCols=FEATURES, outputCol="features")


def run(bench):
    yield from scoring(bench)
    yield from groups(bench)


def scoring(bench):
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
    yield row(
        f"Score {count:,} rows, a bundle of 20 trees", "MLeap's JVM runtime", times["ours"], times["jvm"], 5
    )


def groups(bench):
    count = bench.size(100, 3)
    df, folder = data.rows(bench.spark, count, 200 * count), bench.path("mllib")
    # Without bagging, the trees do not depend on the order of the rows, so the two sides can agree.
    forest = RandomForestRegressor(
        labelCol="y", numTrees=10, maxDepth=5, minInstancesPerNode=2, bootstrap=False, seed=0
    )

    def own_rows(key):
        return assembler().transform(df.where(df.k == key)).coalesce(1)

    def theirs():
        for key in range(count):
            forest.fit(own_rows(key)).save(str(folder / str(key)))
        return [RandomForestRegressionModel.load(str(folder / str(key))) for key in range(count)]

    def ours():
        options = {"group_by": "k", "target": "y", "features": FEATURES, "train_metrics": False}
        info = sg.train(df, forest, progress=False, **options)
        return info, dict(sg.load_model(info.model_uri))

    forest.fit(own_rows(0))  # so that neither side pays for loading Spark ML
    peer, own = harness.once(theirs), harness.once(ours)
    info, models = own.result
    for key in (0, count - 1):
        scored = peer.result[key].transform(own_rows(key)).select(*FEATURES, "prediction").toPandas()
        harness.agree(models[key].predict(scored), scored.prediction)

    job = f"{count} Spark ML forests"
    yield row(f"Fit, save and load {job}", "MLlib", own, peer)
    logged = urlsplit(mlflow.get_logged_model(info.model_id).artifact_location).path
    sizes = zip(harness.folder_size(logged), harness.folder_size(folder), strict=True)
    for unit, (own_size, peer_size) in zip(("files", "bytes"), sizes, strict=True):
        yield Row(f"Store {job}", "MLlib", own_size, peer_size, unit=unit)
