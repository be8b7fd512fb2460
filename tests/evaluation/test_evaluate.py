"""`evaluate`, against scikit-learn's metrics of the models' own predictions."""

import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as oracle
from sklearn.linear_model import LogisticRegression, Ridge

import mlflow_spark_groups as sg
from mlflow_spark_groups.evaluation import running
from tests.support.data import FEATURES, fit_each, predict_each, sales, saved, to_spark, trained

REGRESSION = {
    "r2": oracle.r2_score,
    "rmse": oracle.root_mean_squared_error,
    "mae": oracle.mean_absolute_error,
    "mape": oracle.mean_absolute_percentage_error,
}


@pytest.fixture(params=["pandas", pytest.param("spark", marks=pytest.mark.core)])
def frame(request, tmp_path):
    """Puts rows on an engine. On Spark, every group is spread over partitions."""
    if request.param == "pandas":
        return lambda rows: rows
    return lambda rows: to_spark(request.getfixturevalue("spark"), rows, tmp_path).repartition(2)


def test_metrics_by_group_and_overall_count_what_they_leave_out(frame, tmp_path):
    offset = 1e8  # where sums of squares would lose the variance
    models = fit_each(sales().eval(f"sales = sales + {offset}"), Ridge())
    model, new = saved(models, tmp_path / "pack"), sales(stores=7, seed=1).iloc[:-9]
    new = new.assign(sales=new.sales + offset, **{"w.kg": 1 + new.index % 3})
    new.loc[::10, "sales"] = np.nan
    known = new.dropna().query("store < 6").assign(prediction=lambda rows: predict_each(models, rows))
    unlabelled, unanswered = new.sales.isna().sum(), len(new.dropna()) - len(known)
    with pytest.warns(sg.GroupsWarning, match=f"{unlabelled} have no target, and {unanswered} got no answer"):
        result = sg.evaluate(model, frame(new), metrics="mape", target="sales", weight="w.kg")

    for key, rows in [*known.groupby("store"), (None, known)]:
        ours = result.overall if key is None else result.groups.loc[key]
        for name, metric in REGRESSION.items():
            expected = metric(rows.sales, rows.prediction, sample_weight=rows["w.kg"])
            assert ours[name] == pytest.approx(expected, rel=1e-6, abs=0)
    assert result.groups["rows"].to_dict() == new.groupby("store").size().to_dict()
    assert result.groups["unanswered_rows"].tolist() == [0] * 6 + [unanswered]
    assert result.groups["model_level"].tolist() == [1] * 6 + [pd.NA]
    assert result.groups.loc[6, list(REGRESSION)].isna().all()
    assert (result.overall["rows"], result.overall["unlabelled_rows"]) == (len(new), unlabelled)


def test_classifiers_with_metrics_that_need_whole_groups(frame, tmp_path):
    old, new = (
        rows.assign(
            sales=pd.cut(rows.price + rows.index % 3, [-9, 0.5, 1.5, 9], labels=list("abc")).astype(str)
        )
        for rows in (sales(3), sales(3, seed=1)[:-11])
    )
    models = fit_each(old, LogisticRegression())
    metrics = ["log_loss", "roc_auc", {"kappa": oracle.cohen_kappa_score}]
    result = sg.evaluate(saved(models, tmp_path / "pack"), frame(new), metrics=metrics, target="sales")
    parts = {
        key: (rows.sales, models[key].predict(rows[FEATURES]), models[key].predict_proba(rows[FEATURES]))
        for key, rows in new.groupby("store")
    }
    for key, (y, labels, chances) in [
        *parts.items(),
        (None, map(np.concatenate, zip(*parts.values(), strict=True))),
    ]:
        expected = {
            "accuracy": oracle.accuracy_score(y, labels),
            "f1": oracle.f1_score(y, labels, average="macro"),
            "log_loss": oracle.log_loss(y, chances),
            "roc_auc": oracle.roc_auc_score(y, chances, multi_class="ovr"),
            "kappa": oracle.cohen_kappa_score(y, labels),
        }
        if key is None:
            expected |= {
                n: np.average(result.groups[n], weights=result.groups.rows) for n in ("roc_auc", "kappa")
            }
        ours = result.overall if key is None else result.groups.loc[key]
        assert {name: ours[name] for name in expected} == pytest.approx(expected)


def test_booleans_are_the_labels_0_and_1(tmp_path):
    rows = sales(2).eval("sales = price + promo * promo > 1")
    models = fit_each(rows.astype({"sales": int}), LogisticRegression())
    result = sg.evaluate(saved(models, tmp_path / "pack"), rows, target="sales")
    assert result.overall["f1"] == pytest.approx(oracle.f1_score(rows.sales, predict_each(models, rows)))


@pytest.mark.usefixtures("experiment")
def test_keys_keep_their_identity_and_fallbacks_answer(frame, monkeypatch):
    monkeypatch.setattr(running, "MOST_PARTIAL_SUMS", 0)  # as for a very large pack
    rows = sales().assign(
        region=lambda d: np.array(["7", "007", None])[d.store % 3],
        store=lambda d: pd.array([2**53, 2**53 + 1, None], "Int64")[d.store // 2],
        cost=lambda d: d.sales * 2,
    )
    by = ["region", "store"]
    model = trained(rows[rows.region != "7"], Ridge(), group_by=by, target=["sales", "cost"], fallback=True)
    groups = sg.evaluate(model, frame(rows)).groups
    errors = rows.assign(error=abs(model.predict(rows) - rows[["sales", "cost"]]).mean(axis=1))
    expected = errors.groupby(by, dropna=False).error.mean().reset_index()
    np.testing.assert_allclose(groups["mae"], expected.sort_values(by, na_position="first").error)
    assert groups.index[groups.model_level == 2].equals(model.groups.index)
    assert groups.loc["7", "model_level"].tolist() == [0, 0]


def test_a_function_gets_whole_groups_and_its_point_prediction_is_measured(frame, tmp_path):
    def centred(model, rows):
        return {"spread": rows.promo, "yhat": rows.price - rows.price.mean()}

    rows = sales(3)
    model = saved(
        dict.fromkeys(range(3), "model"),
        tmp_path / "pack",
        predict=centred,
        input_example=rows[["store", *FEATURES]],
    )
    rows.loc[:20, "sales"] = np.nan  # rows that count towards the mean all the same
    errors = abs(rows.price - rows.groupby("store").price.transform("mean") - rows.sales)
    with pytest.warns(sg.GroupsWarning, match="21 have no target"):
        result = sg.evaluate(model, frame(rows), target="sales")
    np.testing.assert_allclose(result.groups["mae"], errors.groupby(rows.store).mean())


def test_rows_that_a_model_refuses_raise_or_are_counted(tmp_path):
    model, rows = saved(fit_each(sales(), Ridge()), tmp_path / "pack"), sales()
    rows.loc[:2, "price"] = np.nan
    rows["sales"] = rows.sales.map(lambda value: round(Decimal(value), 4))
    with pytest.raises(sg.GroupsError, match="on_error='null'"):
        sg.evaluate(model, rows, target="sales")
    with warnings.catch_warnings(action="ignore"):
        overall = sg.evaluate(model, rows, target="sales", on_error="null").overall
    assert overall["unanswered_rows"] == 3
    assert overall["rmse"] == sg.evaluate(model, rows[3:], target="sales").overall["rmse"]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"target": None}, "Name the column of true values with target="),
        ({}, {"target": "sale"}, "Did you mean 'sales'"),
        ({}, {"target": ["sales", "promo"]}, "give 1 values a row"),
        ({}, {"metrics": "roc_auc"}, "is for classifiers"),
        ({}, {"metrics": {"bad": lambda y, p: y}}, "The metric 'bad' failed"),
        ({}, {"weight": "price"}, "weight column 'price' holds -"),
        ({"sales": "many"}, {}, "the models predict numbers"),
        ({"sales": None}, {}, "None of the 80 rows has a value of sales"),
        ({"store": 99}, {}, "No model answers any of the 80 rows"),
        ({"store": "1"}, {}, "keys are integers"),
    ],
)
def test_what_cannot_be_measured_is_refused(tmp_path, change, options, message):
    model = saved(fit_each(sales(2), Ridge()), tmp_path / "pack")
    with pytest.raises(sg.GroupsError, match=message):
        sg.evaluate(model, sales(2).assign(**change), **{"target": "sales"} | options)


def test_no_rows_are_refused(frame, tmp_path):
    with pytest.raises(sg.GroupsError, match="The data has no rows"):
        sg.evaluate(
            saved(fit_each(sales(2), Ridge()), tmp_path / "pack"), frame(sales(2)[:0]), target="sales"
        )
