"""Training forecasters: untidy series, candidates, fallbacks, retraining and the report."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

import mlflow_spark_groups as sg
from mlflow_spark_groups.errors import GroupsWarning, InputError, TrainingError
from tests.forecasting.series import ROLES, monthly, of, series, train

models = pytest.importorskip("statsforecast.models")
pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment")]
MONTHS = pd.date_range("2020-01-01", periods=30, freq="MS")


def untidy():
    plain = series("plain", MONTHS)
    faults = {
        "gap": plain.drop(7),
        "late gap": plain.drop(27),
        "null": plain.assign(sales=plain["sales"].mask(plain.index == 7)),
        "twice": pd.concat([plain, plain[26:27]]),
        "stray": plain.assign(month=plain["month"].mask(plain.index == 0, pd.Timestamp("2020-01-17"))),
        "no date": plain.assign(month=plain["month"].mask(plain.index == 3)),
        "every other": plain[::2],
    }
    return pd.concat([plain, *(rows.assign(city=name) for name, rows in faults.items())], ignore_index=True)


@pytest.mark.parametrize("backtest", [{}, {"test_size": 3, "cv": 2}])
def test_a_faulty_series_fails_by_name(backtest):
    with pytest.warns(GroupsWarning):
        errors = train(untidy(), models.Naive(), max_failed=1, **backtest).groups["error"]
    expected = {
        "gap": "no value for 2020-08-01, and Naive cannot take gaps",
        "late gap": "no value for 2022-04-01",
        "null": "no value for 2020-08-01",
        "twice": "several rows for 2022-03-01. Sum them",
        "stray": "2020-01-17 is off the series' grid, whose step is MS",
        "no date": "null for 'month'",
        "every other": "no value for 2020-02-01",
    }
    assert list(errors.dropna().index) == sorted(expected)
    for city, words in expected.items():
        assert words in errors[city]


def test_a_short_series_is_measured_though_all_those_of_an_earlier_window_fail():
    short = [series(f"short {i}", MONTHS[:6]) for i in range(6)]
    faulty = [series(f"long {i}", MONTHS).drop(1) for i in range(6)]
    with pytest.warns(GroupsWarning):
        groups = train(pd.concat(short + faulty), models.Naive(), test_size=3, cv=2, max_failed=1).groups
    assert groups["mase"].notna().tolist() == [False] * 6 + [True] * 6


def test_a_series_that_is_too_short_is_told_so():
    with pytest.raises(
        TrainingError, match="AutoETS could not fit 2 rows.*simpler candidate, or lower test_size"
    ):
        train(monthly({"Oslo": 8}), models.AutoETS(12), test_size=6)


def test_freq_overrules_what_the_rows_suggest():
    rows = series("Oslo", pd.date_range("2024-01-01", periods=5))  # Monday to Friday
    assert train(rows, models.Naive()).forecast(1)["month"][0] == pd.Timestamp("2024-01-06")
    assert train(rows, models.Naive(), freq="B").forecast(1)["month"][0] == pd.Timestamp("2024-01-08")
    with pytest.raises(TrainingError, match="cannot take gaps"):
        train(rows, models.Naive(), freq="12h")


def test_a_short_series_gets_another_candidate_and_all_are_fitted_on_all_rows():
    rows = monthly({"Oslo": 48, "young": 9, "newborn": 1})
    with pytest.warns(GroupsWarning):
        model = train(
            rows, {"season": models.SeasonalNaive(12), "mean": models.WindowAverage(1)}, test_size=3, cv=2
        )
    assert model.groups["candidate"][["newborn", "young"]].tolist() == ["mean", "mean"]
    assert "gives no number" in model.groups["error"]["young"]
    assert_array_equal(model.groups["fit_rows"], model.groups["rows"])
    found = train(rows, models.WindowAverage(1), test_size=3).forecast(1).set_index("city")["prediction"]
    assert found.to_dict() == rows.sort_values("month").groupby("city")["sales"].last().to_dict()


@pytest.mark.parametrize("on_spark", [False, True])
def test_a_fallback_is_fitted_on_the_mean_of_each_period(on_spark, request):
    rows = monthly().assign(
        region=lambda d: d["city"].map({"Oslo": "north", "Bergen": "north", "Lyon": None})
    )
    rows = rows[(rows["city"] != "Bergen") | (rows["month"] > "2020-06")]
    closed = series("closed", pd.date_range("2018-01-01", periods=14, freq="MS")).assign(region="north")
    stray = series("stray", pd.to_datetime(["2023-12-05"])).assign(region="north")
    df = pd.concat([rows, closed, stray]).assign(month=lambda d: d["month"].dt.date)
    df = request.getfixturevalue("spark").createDataFrame(df) if on_spark else df
    with pytest.warns(GroupsWarning):
        model = train(
            df,
            models.SeasonalNaive(12),
            group_by=["region", "city"],
            test_size=2,
            fallback=True,
            max_failed=1,
        )
    asked = pd.DataFrame(
        {"region": ["north", None, "south"], "city": "new", "month": pd.Timestamp("2024-02-01")}
    )
    found = model.transform(asked)
    assert found["model_level"].tolist() == [1, 1, 0]
    north, last_year = rows[rows["region"] == "north"], rows["month"] == "2023-02-01"
    means = north.groupby("month")["sales"].mean()
    lyon = of(rows, "Lyon").set_index("month")["sales"]["2022-02-01"]
    assert_allclose(found["prediction"], [means["2023-02-01"], lyon, rows["sales"][last_year].mean()])
    fallback = model.fallbacks.set_index("prefix").loc[[("north",)]].iloc[0]
    assert (fallback["fit_rows"], fallback["test_rows"]) == (48, 2)
    assert fallback["mae"] == pytest.approx(means.diff(12)[-2:].abs().mean())
    # The series that failed is forecast by its fallback, from its own last period.
    assert of(model.forecast(1), "stray")[["month", "model_level"]].astype(str).values.tolist() == [
        ["2024-01-01", "1"]
    ]


def test_retraining_editing_and_logging_again_keep_the_forecasts(tmp_path):
    rows, options = monthly(), {"test_size": 3, "interval": 0.9}
    old = train(rows[(rows["city"] != "Oslo") | (rows["month"] < "2023-10")], models.Naive(), **options)
    new = train(rows, models.Naive(), base=old, checkpoint=tmp_path / "saved", **options)
    assert new.groups["origin"].to_dict() == {"Bergen": "carried", "Lyon": "carried", "Oslo": "fitted"}
    expected = train(rows, models.Naive(), **options).forecast(3)
    pd.testing.assert_frame_equal(new.forecast(3), expected)
    edited = old.merge(new, keys=["Oslo"]).drop(["Lyon"])
    for model in (edited, sg.load_model(sg.log_model(edited).model_uri)):
        pd.testing.assert_frame_equal(
            model.forecast(3), expected[expected["city"] != "Lyon"].reset_index(drop=True)
        )
    assert edited.apply(lambda fitted: type(fitted).__name__)["value"].tolist() == ["Naive"] * 2
    with pytest.raises(InputError, match="freq"):
        new.merge(train(monthly(freq="W"), models.Naive(), **options))
    with pytest.raises(InputError, match="forecaster.*merge"):
        sg.log_model({"Oslo": new["Oslo"]}, group_by="city")


def test_a_checkpoint_keeps_finished_series(tmp_path, monkeypatch):
    rows, options = monthly(), {"test_size": 3, "checkpoint": tmp_path / "saved"}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(mlflow, "log_metrics", lambda *_, **__: 1 / 0)
        train(rows, models.Naive(), **options)
    expected = train(rows, models.Naive(), test_size=3)
    monkeypatch.setattr("mlflow_spark_groups.frameworks.forecaster.statsforecast.StatsForecast.fit", None)
    resumed = train(rows, models.Naive(), **options)
    pd.testing.assert_frame_equal(resumed.forecast(2), expected.forecast(2))
    pd.testing.assert_frame_equal(resumed.groups, expected.groups)


def test_evaluate_and_compare_use_mase_and_leave_out_the_history():
    rows = monthly({"Oslo": 48, "Bergen": 48})
    past = rows[rows["month"] < "2023-07"]
    last, seasonal = train(past, models.Naive()), train(past, models.SeasonalNaive(12))
    with pytest.warns(GroupsWarning, match="leave out 84 of 96 rows"):
        groups = sg.evaluate(seasonal, rows).groups
    sales = of(rows, "Oslo")["sales"]
    changes = sales.diff(12).abs()
    assert groups["mase"]["Oslo"] == pytest.approx(changes[42:].mean() / changes[:42].mean())
    result = sg.compare(last, seasonal, rows[rows["month"] >= "2023-07"])
    assert result.metric == "mase"
    assert result.groups["challenger"]["Oslo"] == pytest.approx(groups["mase"]["Oslo"])
    assert result.groups["champion"]["Oslo"] == pytest.approx(
        (sales[42:] - sales[41]).abs().mean() / changes[:42].mean()
    )


def test_the_report_draws_a_few_series(tmp_path):
    rows = monthly({f"<city {i}>": 40 for i in range(12)})
    info = sg.train(rows, models.SeasonalWindowAverage(6, 2), **ROLES, test_size=10, cv=2, interval=0.9)
    page, groups = next(tmp_path.rglob("report.html")).read_text(), sg.load_model(info.model_uri).groups
    assert f"{(groups['mase'] < groups['naive_mase']).sum()} of 12 series beat the seasonal naive" in page
    assert [page.count(f'class="series {line}"') for line in ("history", "backtest", "forecast")] == [8] * 3
    assert f"Worst series: &lt;{groups['mase'].idxmax()[1:-1]}&gt;" in page
    assert "SeasonalWindowAverage(season_length=6, window_size=2)" in page
    assert "series: &lt;city 11&gt;" in page and "<city" not in page


@pytest.mark.parametrize(
    ("estimator", "options", "words"),
    [
        (models.Naive(), {"order_by": None}, "name one column: that of the time"),
        (models.Naive(), {"order_by": "price"}, "cast it to dates, timestamps or integers"),
        (models.Naive(), {"pool": True, "test_size": 2}, "pool is not for forecasters"),
        (models.Naive(), {"max_rows": 10}, "would have gaps"),
        (models.Naive(), {"features": ["price"]}, "Naive takes no regressors"),
        (models.Naive(), {"freq": "often"}, "not a step"),
        (models.CrostonClassic(), {"interval": 0.9, "test_size": 4}, "needs 9 or more errors"),
        ({"a": models.Naive(), "b": Ridge()}, {"test_size": 2}, "mix forecasters and other"),
        (Ridge(), {"freq": "MS"}, "is no forecaster"),
    ],
)
def test_what_cannot_work_is_refused_before_any_fit(estimator, options, words):
    with pytest.raises(InputError, match=words):
        train(monthly(), estimator, **options)


def test_a_fit_function_may_still_return_a_forecaster():
    def fit(rows):
        return models.Naive().fit(rows["sales"].to_numpy())

    rows = monthly()
    model = train(rows, fit, features=[], predict=lambda fitted, rows: fitted.predict(len(rows))["mean"])
    assert np.unique(model.predict(of(rows, "Oslo"))) == of(rows, "Oslo")["sales"].iloc[-1]
    with pytest.raises(InputError, match="holds no forecasters"):
        model.forecast(1)


def test_a_series_that_starts_with_zeros_gets_its_best_candidate():
    rows = series("Oslo", pd.date_range("2024-01-01", periods=70))
    rows.loc[:49, "sales"] = 0
    model = train(rows, {"mean": models.HistoricAverage(), "last": models.Naive()}, test_size=7, cv=3)
    assert model.groups["candidate"]["Oslo"] == "last"
    assert np.isfinite(model.groups["mase"]["Oslo"])


def test_a_longer_series_never_fails_where_a_shorter_one_fits():
    rows = monthly({str(length): length for length in range(14, 36)})
    groups = train(rows, models.SeasonalNaive(7), test_size=7, cv=3).groups
    assert groups["test_rows"].to_dict() == {str(n): 7 * min(n // 7 - 1, 3) for n in range(14, 36)}


def test_a_stray_row_does_not_take_a_fallback_s_history():
    rows = monthly({"Oslo": 30, "Bergen": 30})
    faulty = [series("Oslo", pd.to_datetime(["2022-10-01"])), series("early", MONTHS[:20]).drop(3)]
    with pytest.warns(GroupsWarning, match="2 of 3 groups failed"):
        model = train(pd.concat([rows, *faulty]), models.Naive(), fallback=True, max_failed=1)
    assert model.fallbacks["fit_rows"].tolist() == [30]
    found = of(model.forecast(1), "early").iloc[0]
    assert found["month"] == pd.Timestamp("2022-07-01")
    assert found["prediction"] == pytest.approx(rows["sales"][rows["month"] == MONTHS[-1]].mean())


def test_a_challenger_does_not_lose_by_the_rows_that_it_was_fitted_on():
    rows = monthly({"Oslo": 48, "Bergen": 48})
    old = train(rows[rows["month"] < "2023-01"], models.HistoricAverage())
    new = train(rows[rows["month"] < "2023-07"], models.SeasonalNaive(12))
    with pytest.warns(GroupsWarning):
        result = sg.compare(old, new, rows[rows["month"] >= "2023-01"])
    assert result.improved == sg.compare(old, new, rows[rows["month"] >= "2023-07"]).improved != []


def test_months_among_days_fail_though_the_model_takes_gaps():
    from sktime.forecasting.naive import NaiveForecaster

    rows = pd.concat([series("daily", pd.date_range("2020-01-01", periods=90)), series("monthly", MONTHS)])
    with pytest.warns(GroupsWarning, match="a row only every 31 steps"):
        assert list(train(rows, NaiveForecaster(), max_failed=1)) == ["daily"]
