"""Each library's forecasts and intervals, against its own on the same series."""

import inspect
import logging

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mlflow_spark_groups.errors import GroupsWarning, ScoringError
from mlflow_spark_groups.frameworks.forecaster.library import library_of
from tests.forecasting.series import LENGTHS, for_statsforecast, monthly, of, series, train

statsforecast = pytest.importorskip("statsforecast")
Prophet = pytest.importorskip("prophet").Prophet
pytest.importorskip("sktime")
models = statsforecast.models
pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment")]
BANDS = ["prediction", "prediction_lower", "prediction_upper"]


def by_statsforecast(rows, months):
    found = models.AutoETS(12).fit(rows["sales"].to_numpy()).predict(len(months), level=[80])
    return np.column_stack([found["mean"], found["lo-80"], found["hi-80"]])


def by_prophet(rows, months):
    fitted = Prophet(interval_width=0.8, **PROPHET).fit(
        pd.DataFrame({"ds": rows["month"], "y": rows["sales"]})
    )
    np.random.seed(0)
    return fitted.predict(pd.DataFrame({"ds": months}))[["yhat", "yhat_lower", "yhat_upper"]].to_numpy()


def by_sktime(rows, months):
    fitted = theta().fit(pd.Series(rows["sales"].to_numpy(), pd.PeriodIndex(rows["month"], freq="M")))
    asked = pd.PeriodIndex(months, freq="M")
    return np.column_stack([fitted.predict(asked), fitted.predict_interval(asked, coverage=0.8)])


def theta():
    from sktime.forecasting.theta import ThetaForecaster

    return ThetaForecaster(sp=12)


PROPHET = {"yearly_seasonality": 2, "n_changepoints": 2}
LIBRARIES = {
    "statsforecast": (lambda: models.AutoETS(12), by_statsforecast, 12),
    "prophet": (lambda: Prophet(**PROPHET), by_prophet, 16),
    "sktime": (theta, by_sktime, 12),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_forecasts_and_intervals_are_the_librarys_own(library, spark):
    make, oracle, horizon = LIBRARIES[library]
    rows, expected = monthly(), {}
    for city in LENGTHS:
        months = pd.date_range(of(rows, city)["month"].max(), periods=horizon + 1, freq="MS")[1:]
        expected[city] = months, oracle(of(rows, city), months)
    on_spark = spark.createDataFrame(rows)
    for df in (rows, on_spark, on_spark.withColumn("month", on_spark["month"].cast("date"))):
        model = train(df, make(), interval=0.8)
        assert type(model["Oslo"]) is type(make())
        if df is rows:
            found = model.forecast(horizon)
        else:
            found = model.forecast(horizon, spark=spark)
            assert found.schema["month"].dataType == df.schema["month"].dataType
            found = found.toPandas()
        assert list(found) == ["city", "month", *BANDS]
        for city, (months, values) in expected.items():
            assert list(pd.to_datetime(of(found, city)["month"])) == list(months)
            assert_allclose(of(found, city)[BANDS], values, rtol=1e-9)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_date_has_one_value_in_any_order_or_subset(library):
    model = train(monthly({"Oslo": 40}), LIBRARIES[library][0](), interval=0.9)
    every, state = model.forecast(40), np.random.get_state()[1].copy()
    for rows in ([5], [39, 2], [20, 20, 0], list(range(30))[::-1]):
        asked = every.iloc[rows]
        assert_allclose(model.transform(asked[["city", "month"]])[BANDS], asked[BANDS], rtol=1e-12)
    assert_array_equal(np.random.get_state()[1], state)


def test_backtests_are_those_of_cross_validation():
    rows, naive = monthly(), models.SeasonalNaive(12)
    groups = train(rows, models.AutoETS(12), test_size=4, cv=3).groups
    windows = statsforecast.StatsForecast([models.AutoETS(12), naive], "MS").cross_validation(
        df=for_statsforecast(rows), h=4, step_size=4, n_windows=3
    )
    for city, own in windows.groupby("unique_id"):
        history = of(rows, city).set_index("month")["sales"]
        scales = [history[:cutoff].diff(12).abs().mean() for cutoff in own["cutoff"]]
        for column, prefix in (("AutoETS", ""), ("SeasonalNaive", "naive_")):
            errors = (own["y"] - own[column]).abs()
            found = groups.loc[city, [prefix + "mase", prefix + "wape"]].astype(float)
            assert_allclose(found, [(errors / scales).mean(), errors.sum() / own["y"].sum()], rtol=1e-9)


def test_every_model_of_statsforecast_forecasts_as_it_does_alone():
    rows = monthly({"Oslo": 36}).assign(sales=lambda d: d["sales"].round().astype(int))
    needed = {"season_length": 12, "window_size": 2, "alpha": 0.3, "alpha_d": 0.3, "alpha_p": 0.3, "lags": 1}
    needed |= {"constant": 1.0, "test_size": 4}
    # The automatic searches are slow, and have a plain twin that shares their code.
    skipped = {"SklearnModel", "NaNModel", "AutoARIMA", "AutoTBATS", "AutoMFLES"}
    y, checked = of(rows, "Oslo")["sales"].to_numpy(), []
    for name in sorted(set(models.__all__) - skipped):
        parameters = inspect.signature(kind := getattr(models, name)).parameters.values()
        estimator = kind(**{p.name: needed[p.name] for p in parameters if p.name in needed})
        np.random.seed(0)
        fitted = estimator.new().fit(y)
        try:
            has_intervals = "lo-90" in fitted.predict(2, level=[90])
        except Exception:
            has_intervals = False
        assert library_of(estimator).has_intervals(estimator) == has_intervals, name
        checked.append((estimator, fitted))
    assert len(checked) > 30
    for estimator, fitted in checked[::4]:
        assert_allclose(
            train(rows, estimator).forecast(5)["prediction"], fitted.predict(5)["mean"], rtol=1e-6
        )


def test_conformal_intervals_end_at_their_horizon():
    estimator, rows = (
        models.Naive(prediction_intervals=statsforecast.utils.ConformalIntervals(3, 4)),
        monthly(),
    )
    with pytest.warns(GroupsWarning, match="6 of 18 rows lie further ahead"):
        found = of(train(rows, estimator, interval=0.8).forecast(6), "Oslo")
    own = estimator.new().fit(of(rows, "Oslo")["sales"].to_numpy()).predict(4, level=[80])
    assert_allclose(found["prediction_upper"], [*own["hi-80"], np.nan, np.nan])
    assert found["prediction"].notna().all()


def test_a_model_without_intervals_gets_them_from_its_backtest():
    rng, months = np.random.default_rng(0), pd.date_range("2000-01-01", periods=124, freq="MS")
    walks = [
        pd.DataFrame({"city": i, "month": months, "sales": rng.normal(size=124).cumsum()}) for i in range(60)
    ]
    rows = pd.concat(walks)
    model = train(rows[rows["month"] < months[-4]], models.WindowAverage(1), test_size=4, cv=19, interval=0.8)
    found = model.transform(rows[rows["month"] >= months[-4]])
    assert 0.72 < found["sales"].between(found["prediction_lower"], found["prediction_upper"]).mean() < 0.88
    widths = (found["prediction_upper"] - found["prediction"]).groupby(found["month"]).mean()
    assert_allclose(widths, 1.2816 * np.sqrt([1, 2, 3, 4]), rtol=0.12)  # as for any random walk


def test_regressors_reach_each_library():
    from sktime.forecasting.sarimax import SARIMAX

    rows = of(monthly({"Oslo": 46}), "Oslo")
    past, future = rows[:40], rows[40:].drop(columns="sales")
    y, X, later = past["sales"], past[["price"]], future[["price"]]
    frame = rows.rename(columns={"month": "ds", "sales": "y"})
    cases = [
        (
            models.ARIMA((1, 1, 0)),
            lambda m: m.fit(y.to_numpy(), X.to_numpy()).predict(6, later.to_numpy())["mean"],
        ),
        (Prophet(**PROPHET), lambda m: m.add_regressor("price").fit(frame[:40]).predict(frame[40:])["yhat"]),
        (SARIMAX(), lambda m: m.fit(y, X).predict(list(range(1, 7)), later)),
    ]
    for estimator, oracle in cases:
        model = train(past, estimator, features=["price"])
        expected = np.array(oracle(estimator))
        assert_allclose(model.forecast(6, future=future[::-1])["prediction"], expected, rtol=1e-9)
        # One date at two prices, and without the dates before it.
        scenarios = pd.concat([future[4:5].assign(price=9.0), future[4:5]])
        dear, usual = model.predict(scenarios)
        assert usual == pytest.approx(expected[4], rel=1e-9) and dear != pytest.approx(usual)


def test_a_model_that_reads_earlier_regressors_needs_them_all():
    from sklearn.linear_model import LinearRegression
    from sktime.forecasting.compose import make_reduction

    rows = of(monthly({"Oslo": 46}), "Oslo")
    past, future = rows[:40], rows[40:].drop(columns="sales")
    estimator = make_reduction(LinearRegression(), window_length=3)
    model = train(past, estimator, features=["price"])
    expected = estimator.fit(past["sales"], past[["price"]]).predict(list(range(1, 7)), future[["price"]])
    assert_allclose(model.predict(future[::-1])[::-1], expected)
    assert_allclose(model.predict(future[:2]), expected[:2])
    with pytest.raises(ScoringError, match="regressors of earlier periods.*2023-05-01"):
        model.predict(future[1:])


def test_a_model_that_is_fitted_for_one_horizon_gets_that_of_the_backtest():
    from sklearn.linear_model import LinearRegression
    from sktime.forecasting.compose import make_reduction

    rows = of(monthly({"Oslo": 40}), "Oslo")
    estimator = make_reduction(LinearRegression(), "direct", window_length=3)
    model = train(rows, estimator, test_size=4)
    assert_allclose(
        model.forecast(3)["prediction"], estimator.fit(rows["sales"], fh=[1, 2, 3, 4]).predict()[:3]
    )
    with pytest.raises(ValueError, match="forecasts at most 4 periods"):
        model.forecast(5)


@pytest.mark.parametrize("freq", ["h", "15min", "D", "3D", "B", "W-WED", "2W", "ME", "2MS", "QS", "YE", 1, 5])
def test_sktime_takes_every_step(freq):
    from sktime.forecasting.naive import NaiveForecaster

    times = (
        np.arange(24) * freq if isinstance(freq, int) else pd.date_range("2001-01-01", periods=24, freq=freq)
    )
    rows = series("Oslo", times)
    found = train(rows[:20], NaiveForecaster(sp=3)).forecast(4)
    assert list(found["month"]) == list(times[20:])
    assert_array_equal(found["prediction"], rows["sales"][[17, 18, 19, 17]])


def test_prophet_takes_gaps_and_a_change_of_clocks_quietly(caplog, capfd):
    times = pd.date_range("2024-10-30", "2024-11-03 03:00", freq="30min", tz="America/New_York")
    rows = series("Oslo", times)
    past = rows[:-8].drop([5, 6, 50])
    with caplog.at_level(logging.DEBUG, "cmdstanpy"), caplog.at_level(logging.INFO, "prophet"):
        estimator = Prophet()
        caplog.clear(), capfd.readouterr()
        found = train(past, estimator).forecast(8)
        assert not [record for record in caplog.records if record.name.startswith(("prophet", "cmdstanpy"))]
    assert "chain" not in "".join(capfd.readouterr()).lower()
    assert list(found["month"]) == list(times[-8:])
    own = Prophet().fit(pd.DataFrame({"ds": past["month"].dt.tz_localize(None), "y": past["sales"]}))
    local = times[-8:].tz_localize(None)
    expected = own.predict(pd.DataFrame({"ds": local.unique()})).set_index("ds")["yhat"][local]
    assert_allclose(found["prediction"], expected, rtol=1e-9)


@pytest.mark.parametrize("freq", ["W-SUN", "W-THU"])
def test_sktime_finds_the_seasons_of_weeks(freq):
    rows = series("Oslo", pd.date_range("2020-01-01", periods=40, freq=freq))
    expected = theta().fit(rows.set_index("month")["sales"].to_period()).predict([1, 2])
    assert_allclose(train(rows, theta()).forecast(2)["prediction"], expected)
