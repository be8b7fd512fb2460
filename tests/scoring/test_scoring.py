"""Unknown keys, column types, predict functions and the plans of `transform`."""

import datetime as dt
from decimal import Decimal

import mlflow
import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeClassifier

import mlflow_spark_groups as sg
from mlflow_spark_groups.pack import shards
from mlflow_spark_groups.scoring import routing
from tests.support.data import FEATURES, assert_close, fit_each, predict_each, sales, saved, to_spark, trained

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment")]
NEW = pd.DataFrame({"store": [1, 99], "price": 5.0, "promo": 0.0})


def by_udf(df, uri, columns=("store", *FEATURES)):
    return df.withColumn("prediction", mlflow.pyfunc.spark_udf(df.sparkSession, uri)(F.struct(*columns)))


def test_an_unknown_key_is_an_error_or_a_null(spark, tmp_path):
    uri = sg.train(sales(), Ridge(), group_by="store", target="sales").model_uri
    model, df = sg.load_model(uri), to_spark(spark, NEW, tmp_path)
    with pytest.raises(sg.GroupsError, match="store=99 has no model.*6 groups.*on_unknown='null'"):
        model.predict(NEW)
    assert np.isnan(model.predict(NEW, on_unknown="null")).tolist() == [False, True]
    assert mlflow.pyfunc.load_model(uri).predict(NEW, {"on_unknown": "null"}).prediction.isna().tolist() == [
        False,
        True,
    ]
    lenient = sg.log_model(model, on_unknown="null").model_uri
    for scored in (model.transform(df, on_unknown="null"), by_udf(df, lenient)):
        assert [row.prediction is None for row in scored.collect()] == [False, True]


@pytest.mark.parametrize("labels", [("low", "high"), (False, True), (0, 2**60 + 1)])
def test_an_unanswered_row_never_looks_like_a_label(spark, tmp_path, labels):
    df = sales().assign(sales=lambda d: [labels[high] for high in (d.price > 0).tolist()])
    uri = sg.train(
        df, DecisionTreeClassifier(), group_by="store", target="sales", on_unknown="null"
    ).model_uri
    model, new = sg.load_model(uri), to_spark(spark, NEW, tmp_path)
    assert model.predict(NEW).tolist() == [labels[1], None]
    assert [row.prediction for row in model.transform(new).collect()] == [labels[1], None]
    assert [row.prediction is None for row in model.transform(new, method="predict_proba").collect()] == [
        False,
        True,
    ]
    assert by_udf(new.limit(1), uri).first().prediction == labels[1]
    with pytest.raises(Exception, match="transform"):
        by_udf(new, uri).collect()


def test_whatever_types_trained_will_score_with_nulls(spark):
    schema = "store int, small short, flag boolean, cost decimal(6,2), single float, "
    schema += "kind string, day date, at timestamp, sales double"
    moment = dt.datetime(2024, 1, 1, tzinfo=dt.UTC)
    rows = [
        (
            i % 2,
            i,
            i % 3 == 0,
            Decimal(i) / 4,
            i / 8,
            "ab"[i % 4 // 2],
            dt.date(2024, 1, 1 + i),
            moment + dt.timedelta(hours=i),
            i**1.5,
        )
        for i in range(20)
    ]
    df = spark.createDataFrame([*rows, (0, *[None] * 7, 3.0)], schema)
    calendar = FunctionTransformer(lambda d: np.c_[pd.to_datetime(d["day"]).dt.day, d["at"].dt.hour])
    steps = make_column_transformer(
        (OneHotEncoder(), ["kind"]), (calendar, ["day", "at"]), remainder="passthrough"
    )
    uri = sg.train(
        df, make_pipeline(steps, SimpleImputer(), Ridge()), group_by="store", target="sales"
    ).model_uri
    model = sg.load_model(uri)
    for scored in (model.transform(df), by_udf(df, uri, df.columns[:-1])):
        errors = (
            scored.groupBy("store").agg(F.avg(F.abs(F.col("prediction") - F.col("sales")))).orderBy("store")
        )
        assert_close([row[1] for row in errors.collect()], model.groups.train_mae)


def test_pandas_own_dtypes_train_and_score_through_pyfunc():
    df = sales().assign(promo=lambda d: pd.array(np.where(d.promo > 0, 1, None), "Int64"))
    df = df.assign(
        store=df.store.astype(str).astype("category"), open=pd.array([True, None] * 120, "boolean")
    )
    uri = sg.train(df, RandomForestRegressor(3), group_by="store", target="sales").model_uri
    model = sg.load_model(uri)
    assert_close(
        mlflow.pyfunc.load_model(uri).predict(df.drop(columns="sales")).prediction,
        predict_each(model, df, model.features),
    )


def test_bad_rows_name_their_column_or_group(tmp_path, spark):
    model = saved(fit_each(sales(), Ridge()), tmp_path / "pack")
    for rows, message in (
        (NEW[:1].drop(columns="promo"), "no column 'promo'"),
        (NEW[:1].assign(price=np.nan), "(?s)store=1 could not score.*NaN"),
        (NEW[:1].assign(price="dear"), "store=1 could not score.*dear"),
        (NEW.to_numpy(), "Expected a pandas DataFrame"),
    ):
        with pytest.raises(sg.GroupsError, match=message):
            model.predict(rows)
    with pytest.raises(sg.GroupsError, match="already has a column 'prediction'"):
        model.transform(NEW.assign(prediction=0))
    with pytest.raises(sg.GroupsError, match="'store' holds text"):  # before any job runs
        model.transform(to_spark(spark, NEW.astype({"store": str}), tmp_path))


def test_a_large_frame_goes_round_the_models_several_times(tmp_path, monkeypatch):
    monkeypatch.setattr(routing, "ROWS_PER_VISIT", 3)
    monkeypatch.setattr(shards, "BLOCK", 4000)
    df = sales()
    models = fit_each(df, RandomForestRegressor(2)) | fit_each(df[df.store % 3 == 0], SVR())
    assert_close(saved(models, tmp_path / "pack").predict(df), predict_each(models, df))


def test_a_model_taken_from_the_pack_is_a_copy(tmp_path):
    models = fit_each(sales(), SVR())
    model = saved(models, tmp_path / "pack")
    model[1]._intercept_ += 100
    assert_close(model.predict(sales()), predict_each(models, sales()))


@pytest.mark.parametrize(
    ("estimator", "megabytes", "shuffles"),
    [(RandomForestRegressor(8), "64", 0), (SVR(), "64", 1), (RandomForestRegressor(8), "1", 1)],
)
def test_transform_shuffles_only_when_it_pays(spark, tmp_path, monkeypatch, estimator, megabytes, shuffles):
    df = sales(100, 40)
    model = trained(df, estimator)
    expected = df.assign(expected=predict_each(model, df))
    monkeypatch.setenv("MLFLOW_SPARK_GROUPS_MEMORY_MB", megabytes)
    scored = model.transform(
        to_spark(spark, pd.concat([expected, NEW[1:].assign(store=-1)]), tmp_path), on_unknown="null"
    )
    assert scored._jdf.queryExecution().executedPlan().toString().count("Exchange") == shuffles
    result = scored.toPandas()
    assert list(result.columns) == [*expected.columns, "prediction"] and len(result) == len(df) + 1
    assert_close(result.prediction, result.expected)


def test_a_forecaster_gets_its_whole_group_in_order(spark, tiny_batches, tmp_path, monkeypatch):
    df = pd.DataFrame({"store": np.arange(120) % 3, "day": np.arange(120) // 3}).assign(
        sales=lambda d: d.store * 1000.0 + d.day
    )
    options = {"group_by": "store", "target": "sales", "order_by": "day"}
    uri = sg.train(
        to_spark(spark, df[df.day < 20], tmp_path),
        lambda rows: rows.sales.iloc[-1],
        predict=lambda last, rows: last + np.arange(1, len(rows) + 1),
        test_size=0.2,
        refit=True,
        **options,
    ).model_uri
    model, future = sg.load_model(uri), df[df.day >= 20].sample(frac=1, random_state=0)
    assert model.groups.rmse.tolist() == [0, 0, 0] and model[2] == 2019
    np.testing.assert_array_equal(model.predict(future), future.sales)
    on_spark = to_spark(spark, future, tmp_path).repartition(3)
    late = model.transform(on_spark).where("day > 30")  # a filter must not slip below the model
    assert late.agg(F.count("*"), F.max(F.abs(F.col("prediction") - F.col("sales")))).first() == (27, 0)
    with pytest.raises(Exception, match="needs all the rows of a group"):
        by_udf(on_spark, uri, ["store", "day"]).collect()


def test_a_function_of_single_rows_works_through_spark_udf(spark, tmp_path):
    df = sales()
    fit, predict = (
        (lambda rows: np.polyfit(rows.price, rows.sales, 1)),
        (lambda line, rows: np.polyval(line, rows.price)),
    )
    uri = sg.train(df, fit, predict=predict, group_by="store", target="sales").model_uri
    result = by_udf(to_spark(spark, df, tmp_path), uri).where("store = 3").toPandas()
    assert_close(result.prediction, predict(fit(df[df.store == 3]), result))


def test_a_packed_forecaster_is_refused_by_spark_udf(spark, tmp_path):
    uri = sg.log_model(
        {1: 5.0}, group_by="store", predict=lambda last, rows: last + np.arange(len(rows))
    ).model_uri
    with pytest.raises(Exception, match="needs all the rows of a group"):
        by_udf(to_spark(spark, NEW[:1], tmp_path), uri, ["store"]).collect()
