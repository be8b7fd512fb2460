"""A pack of Spark ML forests against MLlib's own files."""

from concurrent.futures import ThreadPoolExecutor

from pyspark.ml.feature import VectorAssembler
from pyspark.ml.regression import RandomForestRegressionModel, RandomForestRegressor

import mlflow_spark_groups as sg
from benchmarks import data
from benchmarks.harness import agree, row
from benchmarks.product import FEATURES, train
from mlflow_spark_groups.training.sparkml_groups import AT_ONCE


def run(bench):
    count = bench.size(24, 2)
    df = data.rows(bench.spark, count, 200 * count)
    # Without bagging, the trees do not depend on the order of the rows, so the two sides can agree.
    forest = RandomForestRegressor(
        labelCol="y", numTrees=10, maxDepth=5, minInstancesPerNode=2, bootstrap=False, seed=0
    )

    def rows_of(key):
        return (
            VectorAssembler(inputCols=FEATURES, outputCol="features")
            .transform(df.where(df.k == key))
            .coalesce(1)
        )

    def round_trip(key, path):
        forest.fit(rows_of(key)).save(str(path))
        return RandomForestRegressionModel.load(str(path))

    def theirs(groups=count):
        with ThreadPoolExecutor(AT_ONCE) as pool:
            return list(pool.map(round_trip, range(groups), [bench.path("mllib") for _ in range(groups)]))

    def ours(groups=count):
        return dict(sg.load_model(train(df.where(df.k < groups), forest, train_metrics=False).model_uri))

    times = bench.race({"ours": ours, "mllib": theirs}, [lambda: ours(2), lambda: theirs(2)])
    scored = times["mllib"].result[0].transform(rows_of(0)).select(*FEATURES, "prediction").toPandas()
    agree(times["ours"].result[0].predict(scored), scored.prediction)
    job = "Fit, save and load forests of 10 trees"
    yield row(job, f"MLlib, {AT_ONCE} at once", times["ours"], times["mllib"], 1, data.shape(count, 200))
