"""The data and the estimators of the benchmark."""

from pyspark.sql import functions as F
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import TASKS


def names(features=8):
    return [f"x{i}" for i in range(features)]


def forest():
    return RandomForestRegressor(
        10, max_depth=5, min_samples_leaf=2, min_samples_split=8, oob_score=True, random_state=0
    )


def linear():
    return make_pipeline(StandardScaler(), Ridge())


def rows(spark, groups, count, features=8, seed=0):
    """Key ``k``, features, target ``y`` and row number ``t``, with the keys shuffled; held in memory."""
    key = (F.col("id") * 7_368_787 + seed) % groups  # a prime: every group gets the same number of rows
    columns = [F.randn(seed * 1000 + i).alias(name) for i, name in enumerate(names(features))]
    df = spark.range(count, numPartitions=TASKS).select(key.alias("k"), *columns, F.col("id").alias("t"))
    target = F.col("x0") * (1 + F.col("k") % 5) + F.sin(2 * F.col("x1")) + 0.3 * F.randn(seed * 1000 + 999)
    return held(df.withColumn("y", target))


def held(df):
    df = df.cache()
    df.count()
    return df


def checksum(scored, column="prediction"):
    """Makes Spark compute every prediction, and tells whether two ways agree."""
    return list(scored.agg(F.sum(F.abs(column)), F.sum(F.col(column) * F.col("x0"))).first())
