"""Asking by date, through every interface."""

import json
import re
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from mlflow.pyfunc import scoring_server
from numpy.testing import assert_allclose
from pyspark.sql import functions as F

import mlflow_spark_groups as sg
from mlflow_spark_groups.cli import main
from mlflow_spark_groups.errors import GroupsWarning, InputError, ScoringError
from tests.forecasting.series import ROLES, monthly, of, series, train

models = pytest.importorskip("statsforecast.models")
pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment")]
ROOT = Path(__file__).parents[2]
BANDS = ["prediction", "prediction_lower", "prediction_upper"]


def in_order(frame):
    return frame.sort_values(["city", "month"], na_position="first").reset_index(drop=True)


def test_spark_and_serving_give_what_forecast_does(spark, tiny_batches):
    rows = monthly().assign(month=lambda d: d["month"].dt.date)
    uri = sg.train(rows, models.AutoETS(12, "AAA"), **ROLES, interval=0.9).model_uri
    model = sg.load_model(uri)
    expected = in_order(model.forecast(30).sample(25, random_state=0))
    df = spark.createDataFrame(expected[["city", "month"]].sample(frac=1, random_state=1)).repartition(2)
    assert (
        "Exchange hashpartitioning" not in model.transform(df)._jdf.queryExecution().executedPlan().toString()
    )
    assert_allclose(in_order(model.transform(df).toPandas())[BANDS], expected[BANDS], rtol=1e-12)
    by_udf = df.withColumn("found", mlflow.pyfunc.spark_udf(spark, uri)(F.struct("city", "month")))
    assert_allclose(
        in_order(by_udf.select("city", "month", "found.*").toPandas())[BANDS], expected[BANDS], rtol=1e-12
    )

    served = mlflow.pyfunc.load_model(uri)
    body = json.dumps({"dataframe_records": expected[7:8][["city", "month"]].astype(str).to_dict("records")})
    reply = scoring_server.invocations(body, "application/json", served, served.metadata.get_input_schema())
    assert json.loads(reply.response)["predictions"] == [pytest.approx(expected.loc[7, BANDS].to_dict())]


def test_hours_run_on_through_a_change_of_clocks_on_spark(spark):
    hours = pd.date_range("2024-11-02 12:00", periods=20, freq="h", tz="America/New_York")
    rows = series("Oslo", hours.asi8 // 10**9).assign(sales=np.arange(20.0))
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    try:
        df = spark.createDataFrame(rows).withColumn("month", F.timestamp_seconds("month"))
        for known in (10, 16):  # 01:00 comes twice in the forecast, or in the history
            model = train(df.where(f"sales < {known}"), models.RandomWalkWithDrift())
            found = model.forecast(20 - known, spark=spark).select(F.unix_seconds("month"), "prediction")
            assert sorted(map(tuple, found.collect())) == list(
                zip(rows["month"][known:], range(known, 20), strict=True)
            )
            assert (
                model.transform(df.where(f"sales >= {known}")).where("prediction <=> sales").count()
                == 20 - known
            )
    finally:
        spark.conf.unset("spark.sql.session.timeZone")


def test_dates_that_have_no_forecast():
    model = train(monthly(), models.Naive())

    def asked(*dates):
        return pd.DataFrame({"city": "Oslo", "month": np.array(dates, "M8[us]")})

    with pytest.warns(
        GroupsWarning, match="2 of 3 rows are not after the history.*2023-12-01 of group city='Oslo'"
    ):
        assert np.isnan(model.predict(asked("2023-12-01", "1999-01-01", "2024-01-01"))).tolist() == [
            True,
            True,
            False,
        ]
    refusals = {
        "2024-01-15": "2024-01-15 is not one of its periods, of which the next are 2024-01-01 and 2024-02-01",
        "NaT": "month null is not one of its periods",
        "9999-12-01": "steps after its last period, 2023-12-01, and it forecasts at most 240",
    }
    for date, words in refusals.items():
        with pytest.raises(ScoringError, match=f"city='Oslo'.*{words}"):
            model.predict(asked("2024-01-01", date))
    with pytest.warns(GroupsWarning, match="3 of 4 rows were refused"):
        found = model.predict(asked("2024-01-01", *refusals), on_error="null")
    assert np.isnan(found).tolist() == [False, True, True, True]
    assert not len(model.transform(asked()))
    for horizon in (0, 1.5, True, 10**12):
        with pytest.raises(InputError, match="horizon is"):
            model.forecast(horizon)


def test_future_holds_the_regressors(spark):
    rows = monthly({"Oslo": 44, "Bergen": 42, "Lyon": 44}).replace({"city": {"Lyon": None}})
    is_past = rows.groupby("city", dropna=False)["month"].rank(ascending=False) > 4
    model, future = (
        train(rows[is_past], models.ARIMA((1, 1, 0)), features=["price"]),
        rows.drop(columns="sales"),
    )
    expected = in_order(model.transform(future[~is_past])).drop(columns="price")
    for found in (
        model.forecast(4, future=future),
        model.forecast(4, future=future, spark=spark).toPandas(),
        model.forecast(4, future=spark.createDataFrame(future)).toPandas(),
    ):
        pd.testing.assert_frame_equal(in_order(found), expected, check_dtype=False)
    for_all = of(future, "Oslo").drop(columns="city")
    assert_allclose(
        of(model.forecast(4, future=for_all), "Oslo")["prediction"], of(expected, "Oslo")["prediction"]
    )
    for given, words in (
        (None, "Pass their values"),
        (future, "has 0 rows for"),
        (pd.concat([future] * 2), "has 2"),
    ):
        with pytest.raises(InputError, match=words):
            model.forecast(5, future=given)


def test_the_command_line_trains_and_forecasts(tmp_path):
    def run(*arguments):
        done = CliRunner().invoke(main, list(map(str, arguments)))
        assert not done.exit_code, done.output
        return done.stdout

    rows = monthly().assign(note="not a regressor")
    rows.to_csv(tmp_path / "sales.csv", index=False)
    roles = ("--group-by", "city", "--target", "sales", "--order-by", "month", "--json", "--freq", "MS")
    printed = run("train", tmp_path / "sales.csv", *roles, "--estimator", "SeasonalNaive(season_length=12)")
    run("forecast", json.loads(printed)["model_uri"], "--horizon", 2, "-o", tmp_path / "next.csv")
    found = of(pd.read_csv(tmp_path / "next.csv"), "Oslo")
    assert found["month"].tolist() == ["2024-01-01", "2024-02-01"]
    assert_allclose(found["prediction"], of(rows, "Oslo")["sales"][36:38])


def test_the_example_runs_on_spark(spark, tmp_path, monkeypatch, capsys):
    from examples import forecasting

    days = forecasting.daily_flights().query("origin == 'JFK' and carrier in ('B6', 'HA')")
    monkeypatch.setattr(forecasting, "daily_flights", lambda: days)
    forecasting.run(spark, tmp_path)
    model = sg.load_model(re.search(r"models:/\S+", capsys.readouterr().out)[0])
    chosen = forecasting.CANDIDATES[model.groups["candidate"]["JFK", "B6"]]
    past = days.query("carrier == 'B6'")["flights"].to_numpy()[:273]
    found = pd.read_parquet(tmp_path / "forecasts").query("carrier == 'B6'").sort_values("date")
    assert_allclose(found["prediction"], chosen.new().fit(past).predict(14)["mean"], rtol=1e-6)


def test_the_snippets_of_the_docs_run():
    pytest.importorskip("hierarchicalforecast")
    rows = monthly({"Oslo": 36, "Bergen": 36}).assign(region="north")
    prices = pd.DataFrame({"month": pd.date_range("2023-01-01", periods=3, freq="MS"), "price": 1.5})
    names = {"sales": rows, "pandas_sales": rows, "prices": prices}
    pages = [(ROOT / name).read_text() for name in ("README.md", "docs/forecasting.md")]
    snippets = [re.findall(r"```python\n(.*?)```", page, re.DOTALL) for page in pages]
    (in_readme,) = (snippet for snippet in snippets[0] if "statsforecast" in snippet)
    for snippet in (in_readme, *snippets[1]):
        exec(snippet, names)
    reconciled = names["reconciled"].pivot(
        index="ds", columns="unique_id", values=names["reconciled"].columns[-1]
    )
    assert_allclose(reconciled["north"], reconciled["north/Oslo"] + reconciled["north/Bergen"])
