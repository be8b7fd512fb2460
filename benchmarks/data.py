"""The data and the estimators of the benchmark. The key is ``k``, the target ``y`` and the row number ``t``."""

import numpy as np
import pandas as pd
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, StructType
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import TASKS


def names(features=8):
    return [f"x{i}" for i in range(features)]


def forest():
    """The "small forest" of the tables."""
    return RandomForestRegressor(10, max_depth=5, min_samples_leaf=2, min_samples_split=8, random_state=0)


def linear():
    return make_pipeline(StandardScaler(), Ridge())


def shape(groups, rows, features=8, keys="integer"):
    """For a row of the result. ``rows`` is per group, as a number or in words."""
    rows = rows if isinstance(rows, str) else f"{rows:,.0f}"
    return f"{groups:,} groups of {rows} rows, {features} features, {keys} keys"


def generated(spark, group, count, features, seed):
    columns = [F.randn(seed * 1000 + i).alias(name) for i, name in enumerate(names(features))]
    df = spark.range(count, numPartitions=TASKS).select(group.alias("k"), *columns, F.col("id").alias("t"))
    target = F.col("x0") * (1 + F.col("k") % 5) + F.sin(2 * F.col("x1")) + 0.3 * F.randn(seed * 1000 + 999)
    return df.withColumn("y", target)


def even(spark, groups, count, features=8, seed=0):
    """Groups of one size, with shuffled integer keys."""
    return generated(spark, (F.col("id") * 7_368_787 + seed) % groups, count, features, seed)  # a prime


def rows(spark, groups, count, features=8, seed=0):
    return held(even(spark, groups, count, features, seed))


def uneven(spark, groups, count, features=8, seed=0):
    """Shuffled text keys. Sizes run evenly from a fifth of their mean to nine fifths."""
    place = (F.sqrt(1 + 80 * F.rand(seed * 1000 + 998)) - 1) / 8
    return with_text_keys(generated(spark, F.floor(place * groups), count, features, seed))


def with_text_keys(df):
    return df.withColumn("k", F.concat(F.lit("store-"), "k"))


def labelled(df):
    return df.withColumn("y", (F.col("y") > 0).cast("double"))


def held(df):
    df = df.cache()
    df.count()
    return df


def frame(groups, count, seed=0):
    """In pandas: groups of one size, with shuffled integer keys."""
    random = np.random.default_rng(seed)
    df = pd.DataFrame(random.normal(size=(count, 8)), columns=names())
    df["k"] = random.permutation(count) % groups
    return df.assign(y=df.x0 * (1 + df.k % 5) + np.sin(2 * df.x1) + 0.3 * random.normal(size=count))


def checksum(scored, column="prediction"):
    """Makes Spark compute every prediction, and tells whether two ways agree on their first output."""
    value, kind = F.col(column), scored.schema[column].dataType
    if isinstance(kind, StructType | ArrayType):
        value = value[kind.names[0] if isinstance(kind, StructType) else 0]
    value = value.cast("double")
    return list(scored.agg(F.sum(F.abs(value)), F.sum(value * F.col("x0"))).first())
