"""`compare`: who wins each group, and which keys can be promoted."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as oracle
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge

import mlflow_spark_groups as sg
from tests.evaluation.test_evaluate import frame  # noqa: F401
from tests.support.data import FEATURES, fit_each, predict_each, sales, saved, trained

pytestmark = pytest.mark.filterwarnings("ignore::mlflow_spark_groups.GroupsWarning")


def test_each_group_has_a_winner_and_overall_is_on_the_shared_rows(frame, tmp_path):  # noqa: F811
    good, poor = fit_each(sales(), Ridge()), fit_each(sales(), Ridge(alpha=300))
    old, new = (
        {0: poor[0], 1: good[1], 2: good[2], 3: good[3]},
        {0: good[0], 1: poor[1], 2: good[2], 4: good[4]},
    )
    rows = sales(seed=1)
    with pytest.warns(sg.GroupsWarning, match="120 of 240 rows: 80 got no answer from the champion, and 80"):
        result = sg.compare(
            saved(old, tmp_path / "old"), saved(new, tmp_path / "new"), frame(rows), target="sales"
        )
    winners = ["challenger", "champion", "tie", "champion", "challenger", "nobody"]
    assert result.groups["winner"].fillna("nobody").tolist() == winners
    assert (result.metric, result.improved) == ("rmse", [0, 4])
    shared = rows.query("store < 3")
    for side, models in (("champion", old), ("challenger", new)):
        squares = (predict_each(models, shared) - shared.sales) ** 2
        assert result.overall[side] == pytest.approx(squares.mean() ** 0.5)
        np.testing.assert_allclose(
            result.groups[side], [*squares.groupby(shared.store).mean() ** 0.5, *[np.nan] * 3]
        )
    assert [result.overall[name] for name in ("challenger_wins", "champion_wins", "ties")] == [2, 2, 1]


@pytest.mark.usefixtures("experiment")
def test_a_group_that_a_fallback_wins_is_not_improved_and_the_champion_may_be_global(frame):  # noqa: F811
    rows = sales(3)
    old, new = (
        trained(rows, DummyRegressor(), group_by=[]),
        trained(rows.query("store != 1"), Ridge(), fallback=True),
    )
    result = sg.compare(old, new, frame(rows), metric=lambda y, p: np.median(abs(y - p)))
    assert set(result.groups["winner"]) == {"challenger"}
    assert result.groups["challenger_level"].tolist() == [1, 0, 1]
    assert result.improved == [0, 2]
    np.testing.assert_allclose(
        result.groups["champion"], abs(rows.sales - rows.sales.mean()).groupby(rows.store).median()
    )
    with pytest.raises(sg.GroupsError, match="Swap the two"):
        sg.compare(new, old, rows)


def test_a_challenger_does_not_win_by_refusing_rows(tmp_path):
    old = saved(fit_each(sales(2), HistGradientBoostingRegressor(max_iter=1)), tmp_path / "old")
    new, rows = saved(fit_each(sales(2), Ridge()), tmp_path / "new"), sales(2)
    rows.loc[rows.query("store == 1").index[0], "price"] = np.nan
    result = sg.compare(old, new, rows, target="sales", on_error="null")
    assert (result.groups["challenger"] < result.groups["champion"]).all()
    assert result.improved == [0]


@pytest.mark.parametrize(
    ("metric", "expected"), [(None, oracle.accuracy_score), ("log_loss", oracle.log_loss)]
)
def test_classifiers_without_keys(tmp_path, metric, expected):
    rows = sales(1).eval("sales = price > 0.5")
    models = [LogisticRegression(C=strength).fit(rows[FEATURES], rows.sales) for strength in (1e-3, 1)]
    old, new = (saved(model, tmp_path / str(i), group_by=None) for i, model in enumerate(models))
    result = sg.compare(old, new, rows, metric=metric, target="sales")
    answers = (models[1].predict_proba if metric else models[1].predict)(rows[FEATURES])
    assert result.overall["challenger"] == pytest.approx(expected(rows.sales, answers))
    assert (result.overall["winner"], result.improved) == ("challenger", [()])
    with pytest.raises(sg.GroupsError, match="One pack predicts labels and the other numbers"):
        sg.compare(old, saved(fit_each(sales(1), Ridge()), tmp_path / "other"), rows, target="sales")


def test_bias_is_best_near_zero(tmp_path):
    rows = pd.DataFrame({"store": [0, 1], "price": 0.0, "promo": 0.0, "sales": 0.0})
    old, new = (
        saved(fit_each(rows.assign(sales=constants), DummyRegressor()), tmp_path / str(i))
        for i, constants in enumerate([[-2, 1], [1, -2]])
    )
    assert sg.compare(old, new, rows, metric="bias", target="sales").improved == [0]


def test_merging_the_improved_keys_gives_the_better_of_both(tmp_path):
    good, poor, rows = fit_each(sales(), Ridge()), fit_each(sales(), Ridge(alpha=300)), sales(3, seed=1)
    old, new = saved({0: poor[0], 1: good[1]}, tmp_path / "old"), saved(good | {1: poor[1]}, tmp_path / "new")
    best = old.merge(new, keys=sg.compare(old, new, rows, target="sales").improved)
    expected = oracle.mean_absolute_error(rows.sales, predict_each(good, rows))
    assert sg.evaluate(best, rows, target="sales").overall["mae"] == pytest.approx(expected)
