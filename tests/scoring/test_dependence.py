"""Models whose rows affect each other, and answers that come back in another order."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import mlflow_spark_groups as sg
from mlflow_spark_groups.internals import workers
from tests.support.data import assert_close, sales, saved, to_spark, trained

pytestmark = pytest.mark.usefixtures("experiment")


def series(days=120):
    df = pd.DataFrame({"store": np.arange(3 * days) % 3, "day": np.arange(3 * days) // 3})
    df["price"] = np.random.default_rng(0).normal(size=len(df))
    return df.assign(sales=df.groupby("store").price.diff().fillna(0)).sample(frac=1, random_state=0)


def differencing():
    return make_pipeline(FunctionTransformer(lambda X: X.diff().fillna(0)), LinearRegression())


@pytest.mark.core
def test_a_pipeline_with_a_lag_is_scored_in_order_and_whole(spark, tiny_batches, tmp_path):
    df = series()
    on_spark = to_spark(spark, df, tmp_path).repartition(3)
    uri = sg.train(on_spark, differencing(), group_by="store", target="sales", order_by="day").model_uri
    model = sg.load_model(uri)
    for scored in (model.transform(df), model.transform(on_spark).toPandas()):
        assert_close(scored.prediction, scored.sales)
    with pytest.raises(Exception, match="needs all the rows of a group"):
        on_spark.select(mlflow.pyfunc.spark_udf(spark, uri)(F.struct("store", "day", "price"))).collect()
    with pytest.raises(sg.GroupsError, match="depend on the order.*Pass order_by"):
        trained(on_spark, differencing(), features=["price"])
    with pytest.raises(sg.GroupsError, match="series mixed together"):
        trained(df, differencing(), order_by="day", fallback=True)


@pytest.mark.core
def test_without_order_by_rows_keep_the_order_in_which_they_came(spark, tiny_batches, tmp_path):
    df = series().sort_values("day")
    scored = (
        trained(df, differencing(), features=["price"]).transform(to_spark(spark, df, tmp_path)).toPandas()
    )
    assert_close(scored.prediction, scored.sales)


def test_a_long_lag_is_noticed_although_the_first_groups_are_short(tmp_path, monkeypatch):
    df = pd.concat([series(), series(5).assign(store=lambda d: d.index + 10)], ignore_index=True)
    options = {"predict": lambda _, rows: rows.price.shift(100).fillna(0), "group_by": "store"}
    uris = [
        sg.train(df, len, target="sales", order_by="day", **options).model_uri,
        sg.log_model({0: 1}, features=["price"], **options).model_uri,
    ]
    monkeypatch.setattr(workers, "in_spark_worker", lambda: True)
    for uri in uris:
        with pytest.raises(sg.GroupsError, match="needs all the rows of a group"):
            mlflow.pyfunc.load_model(uri).predict(df)


def test_rows_that_are_independent_need_no_order_column_at_scoring():
    df = series()
    model = trained(df, make_pipeline(FunctionTransformer(np.sin), Ridge()), order_by="day")
    assert_close(
        model.predict(df.drop(columns="day").query("store == 1")),
        model[1].predict(df.query("store == 1")[["price"]]),
    )


def test_a_models_own_method_gets_its_rows_in_order(tmp_path):
    class Steps:
        def predict(self, X):
            return np.arange(len(X), dtype=float)

    new = pd.DataFrame({"store": 1, "day": [12, 10, 11], "price": 0.0})
    packs = (
        saved({1: Steps()}, tmp_path / "pack", features=["price"], order_by="day"),
        trained(series(), lambda rows: Steps(), order_by="day"),
    )
    assert [pack.predict(new).tolist() for pack in packs] == [[2, 0, 1]] * 2


def test_an_index_puts_answers_on_their_rows_and_another_order_is_refused():
    df = sales()
    model = trained(df, len, predict=lambda _, rows: rows.sort_values("price").promo)
    assert_close(model.predict(df), df.promo)
    with pytest.raises(sg.GroupsError, match="in another order than its rows"):
        trained(df, len, predict=lambda _, rows: rows.sort_values("price").promo.to_numpy())


@pytest.mark.parametrize("days", [np.arange(12), pd.date_range("2024", periods=12, freq="MS").date])
@pytest.mark.parametrize("options", [{}, {"test_size": 0.25, "refit": True}])
def test_a_forecaster_need_not_predict_its_past(days, options):
    def forecast(last, rows):
        assert (rows.day > last).all()
        return np.arange(1.0, len(rows) + 1)

    df = pd.DataFrame({"store": 1, "day": days, "sales": 0.0})
    model = trained(df[:10], lambda rows: rows.day.max(), predict=forecast, order_by="day", **options)
    assert model.predict(df[:9:-1]).tolist() == [2, 1]


@pytest.mark.core
def test_a_filter_on_the_prediction_stays_above_a_join(spark):
    model = trained(sales(4), Ridge())
    rows = spark.range(60).selectExpr("id % 6 store", "1D price", "1D promo")
    assert (
        model.transform(rows.join(spark.range(4).toDF("store"), "store")).where("prediction > 0").count()
        == 40
    )


@pytest.mark.parametrize("spelling", ["%d-%m-%Y", "%m/%d/%y", "%b %Y", "%Y-%-m-%-d", "week %-W"])
def test_text_that_would_sort_wrongly_is_refused(spelling):
    days = pd.date_range("2024-01-01", periods=90)
    df = sales(1, 90).assign(day=days.strftime(spelling))
    with pytest.raises(sg.GroupsError, match="'day' holds text such as.*Cast it to dates"):
        trained(df, Ridge(), order_by="day")
    model = trained(
        df.assign(day=days.strftime("%Y-%m-%d"))[::-1],
        lambda rows: rows.day.tolist(),
        predict=lambda _, rows: rows.price,
        order_by="day",
    )
    assert model[0] == days.strftime("%Y-%m-%d").tolist()


def test_a_worker_is_recognised_whichever_socket_spark_uses(monkeypatch):
    for name in ("SPARK_BUFFER_SIZE", "SPARK_LOCAL_DIRS", "PYTHON_UNIX_DOMAIN_ENABLED"):
        assert not workers.in_spark_worker() or name == "PYTHON_UNIX_DOMAIN_ENABLED"
        monkeypatch.setenv(name, "1")
    assert workers.in_spark_worker()


@pytest.mark.parametrize("promoting", [1, 10, 100])
def test_a_lag_of_a_rare_flag_is_found_and_is_not_taken_for_reordering(promoting, monkeypatch):
    random = np.random.default_rng(0)
    df = pd.DataFrame({"store": np.repeat(np.arange(100), 30), "day": np.tile(np.arange(30), 100)})
    df["promo"] = ((random.random(3000) < 0.2) & (df.store < promoting)) * 1.0
    df = df.assign(sales=10 + 50 * df.groupby("store").promo.shift().fillna(0)).sample(frac=1, random_state=0)
    lagging = make_pipeline(FunctionTransformer(lambda X: X.shift().fillna(0)), LinearRegression())
    model = trained(df, lagging, order_by="day")
    assert_close(model.predict(df), df.sales)
    with pytest.raises(sg.GroupsError, match="no column 'day'"):
        model.predict(df.drop(columns="day"))


@pytest.mark.core
def test_filling_gaps_is_found_without_gaps_and_an_unnoticed_lag_still_gets_its_order(spark, tmp_path):
    df = series().assign(sales=lambda d: d.price)
    filling = make_pipeline(FunctionTransformer(lambda X: X.ffill().fillna(0)), LinearRegression())
    with pytest.raises(sg.GroupsError, match="no column 'day'"):
        trained(df, filling, order_by="day").predict(df.drop(columns="day"))

    hidden = make_pipeline(FunctionTransformer(lambda X: X.where(X < 99, X.shift())), LinearRegression())
    model, new = trained(df, hidden, order_by="day"), df.assign(price=df.price.mask(df.day % 7 == 6, 100))
    new["expected"] = new.price.where(new.price < 99, new.sort_values("day").groupby("store").price.shift())
    for scored in (
        model.transform(new),
        model.transform(to_spark(spark, new, tmp_path).repartition(3)).toPandas(),
    ):
        assert_close(scored.prediction, scored.expected)
