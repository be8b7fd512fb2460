"""`train` with Spark ML estimators, against each group's own fit."""

import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.classification import DecisionTreeClassifier
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import PCA, StringIndexer, VectorAssembler
from pyspark.ml.regression import DecisionTreeRegressor, LinearRegression, RandomForestRegressor
from pyspark.ml.tuning import TrainValidationSplit
from pyspark.sql import functions as F
from sklearn import linear_model
from sklearn.metrics import r2_score

import mlflow_spark_groups as sg
from tests.mleap.cases import NUMBERS, assert_same, rows, to_spark

pytestmark = pytest.mark.usefixtures("experiment")


def train(df, estimator, **options):
    options = {"group_by": "store", "target": "y", "features": NUMBERS, "progress": False} | options
    return sg.load_model(sg.train(df, estimator, **options).model_uri)


def least_squares(frame, weight=None):
    return linear_model.LinearRegression().fit(frame[NUMBERS], frame.y, weight)


@pytest.fixture
def frame():
    return rows(120).assign(store=np.arange(120) % 2, day=np.arange(120)[::-1], w=np.arange(120) % 5 + 1.0)


@pytest.mark.core
def test_each_group_is_fitted_on_its_first_rows_and_measured_on_its_last(spark, frame):
    df = to_spark(spark, frame).withColumn("store", F.when(F.col("store") == 1, 2**53 + 1))
    pack = train(df, LinearRegression(), order_by="day", test_size=0.25, weight="w")
    for key, (_, own) in zip([None, 2**53 + 1], frame.groupby("store"), strict=True):
        held, training = own[:15], own[15:]
        expected = least_squares(training, training.w).predict(held[NUMBERS])
        assert_same(pack[key].predict(held), expected)
        facts = pack.groups.iloc[int(key is not None)]
        assert facts.r2 == pytest.approx(r2_score(held.y, expected, sample_weight=held.w))
        assert (facts.rows, facts.fit_rows) == (60, 45)


def test_gate_refit_failure_and_fallback(spark, frame):
    frame.loc[frame.store == 1, "y"] = np.random.default_rng(0).normal(size=60)
    frame = pd.concat([frame, frame.head(3).assign(store=2, y=np.nan)])
    candidates = {"flat": LinearRegression(regParam=1e6), "line": LinearRegression()}
    options = {"test_size": 0.3, "gate": "r2 > 0.4", "refit": True, "fallback": True, "max_failed": 0.5}
    with pytest.warns(sg.GroupsWarning, match="3 rows have no target"):
        pack = train(to_spark(spark, frame), candidates, **options)
    assert pack.groups.status.tolist() == ["ok", "rejected", "failed"]
    assert pack.groups.candidate[0] == "line"
    assert_same(pack[0].predict(frame), least_squares(frame[frame.store == 0]).predict(frame[NUMBERS]))
    assert_same(pack.predict(frame.assign(store=1)), pack.fallback().predict(frame))


@pytest.mark.core
@pytest.mark.parametrize("own_indexer", [True, False])
def test_a_classifier_predicts_the_targets_own_labels(spark, frame, own_indexer):
    frame["word"] = np.where(
        frame["size"] == frame.store, "same", np.where(frame.town == "Oslo", "north", "other")
    )
    stages = [
        StringIndexer(inputCols=["town", "size"], outputCols=["t", "s"]),
        VectorAssembler(inputCols=["t", "s"], outputCol="features"),
        DecisionTreeClassifier(),
    ]
    stages[:0] = [StringIndexer(inputCol="word", outputCol="label")] * own_indexer
    pack = train(to_spark(spark, frame), Pipeline(stages=stages), target="word", features=["size", "town"])
    assert pack.predict(frame).tolist() == frame.word.tolist()
    assert pack.groups.train_accuracy.tolist() == [1, 1]


def test_array_features_a_search_and_timestamp_keys(spark, frame):
    moment = datetime(2024, 11, 3, 6, 30, 0, 1, UTC)
    df = to_spark(spark, frame).select(F.lit(moment).alias("store"), F.array("a", "b").alias("x.y"), "c", "y")
    line = LinearRegression()
    grid = [{line.regParam: 1e3}, {line.regParam: 0.0}]
    search = TrainValidationSplit(estimator=line, estimatorParamMaps=grid, evaluator=RegressionEvaluator())
    pack = train(df, search, features=["x.y", "c"])
    scored = frame.assign(store=moment, **{"x.y": frame[["a", "b"]].values.tolist()})
    assert_same(pack.predict(scored), least_squares(frame).predict(frame[NUMBERS]))
    assert json.loads(pack.groups.params.iloc[0]) == {"regParam": 0.0}


def test_reruns_agree_whatever_the_partitions_and_a_base_carries_over(spark, frame):
    df, forest = to_spark(spark, frame), RandomForestRegressor(numTrees=3, maxDepth=2)
    first = train(df, forest, max_rows=40, train_metrics=False)
    again = train(df.where("store = 1").repartition(3), forest, max_rows=40, train_metrics=False, base=first)
    assert again.groups.origin.tolist() == ["carried", "fitted"]
    assert again.groups.fit_rows.tolist() == [40, 40]
    assert again.predict(frame).tolist() == first.predict(frame).tolist()


def test_what_no_group_could_be_fitted_with_is_refused(spark, frame):
    df, tree = to_spark(spark, frame), DecisionTreeRegressor()
    for data, estimator, options, reason in [
        (frame, tree, {}, "needs a DataFrame of a classic Spark session"),
        (df, Pipeline(stages=[PCA(k=1), tree]), {}, "PCA has no compiled form"),
        (
            df,
            Pipeline(stages=[VectorAssembler(inputCols=["a", "day"], outputCol="features"), tree]),
            {},
            "'day'",
        ),
        (df, {"ours": tree, "other": linear_model.Ridge()}, {"test_size": 0.2}, "mix Spark ML"),
        (df, tree, {"test_size": 0.2, "gate": "f1 > 0"}, "not a condition"),
        (df, tree, {"features": ["town"]}, "2 of 2 groups failed(.|\n)*string"),
    ]:
        with pytest.raises(sg.GroupsError, match=reason):
            train(data, estimator, **options)
