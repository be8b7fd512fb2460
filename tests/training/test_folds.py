"""`cv`, an integer `test_size`, `metrics`, `select` and the candidates table, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import PredefinedSplit, TimeSeriesSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.svm import LinearSVC

import mlflow_spark_groups as sg
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.evaluation.splits import Split
from tests.support.data import FEATURES, assert_close, fit_each, predict_each, sales, to_spark, trained

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment")]


def weekly():
    df = sales(5, 30)[:131]
    return df.assign(week=np.random.default_rng(1).permutation(len(df)))


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=6),
    st.sampled_from([None, 0.1, 0.3, 1, 4]),
    st.integers(2, 3),
    st.booleans(),
)
def test_every_fold_leaves_rows_to_train_on_and_no_row_is_held_twice(sizes, test_size, cv, is_ordered):
    split, sizes = Split(test_size, cv, is_ordered, 0), np.array(sizes)
    labels = split.fold_of_rows(sizes)
    for folds, held in zip(np.split(labels, np.cumsum(sizes)[:-1]), split.held_sizes(sizes).T, strict=True):
        assert [np.sum(folds == fold) for fold in range(cv)] == held.tolist()
        assert all(split.trains_on(folds, fold).sum() >= 2 for fold in np.flatnonzero(held))
        assert not is_ordered or (np.diff(folds) >= 0).all()


@pytest.mark.parametrize(("engine", "test_size"), [("pandas", 4), ("pandas", None), ("spark", 4)])
def test_windows_are_those_of_a_time_series_split(engine, test_size, request, tmp_path):
    df = weekly()
    given = to_spark(request.getfixturevalue("spark"), df, tmp_path) if engine == "spark" else df
    model = trained(given, Ridge(), order_by="week", test_size=test_size, cv=3, metrics="mape")
    for store, rows in df.sort_values("week").groupby("store"):
        X, y = rows[FEATURES], rows.sales
        folds = list(TimeSeriesSplit(3, test_size=test_size).split(X))
        predicted = np.concatenate([Ridge().fit(X.iloc[a], y.iloc[a]).predict(X.iloc[b]) for a, b in folds])
        truth, found = y.iloc[-len(predicted) :], model.groups.loc[store]
        assert found.rmse == pytest.approx(metrics.root_mean_squared_error(truth, predicted))
        assert found.mape == pytest.approx(metrics.mean_absolute_percentage_error(truth, predicted))
        assert (found.test_rows, found.fit_rows) == (len(truth), len(rows))
    assert_close(model.predict(df), predict_each(fit_each(df, Ridge()), df))


@pytest.mark.parametrize("estimator", [LogisticRegression(), KNeighborsClassifier()])
def test_k_fold_probabilities_are_those_of_cross_val_predict(estimator):
    df = sales(3, 50).assign(sales=lambda rows: np.where(rows.sales + 2 * rows.promo > 0, "up", "down"))
    groups = trained(df, estimator, cv=4, metrics=["log_loss", "roc_auc"]).groups
    for store, rows in df.groupby("store"):
        folds = PredefinedSplit(Split(None, 4, False, 0).fold_of_rows(np.array([50])))
        found = cross_val_predict(estimator, rows[FEATURES], rows.sales, cv=folds, method="predict_proba")
        assert groups.log_loss[store] == pytest.approx(metrics.log_loss(rows.sales, found))
        assert groups.roc_auc[store] == pytest.approx(metrics.roc_auc_score(rows.sales, found[:, 1]))


def test_a_group_too_short_for_all_windows_gets_the_last_ones():
    df = pd.concat([sales(1, size).assign(store=size, week=range(size)) for size in (3, 7, 11, 20)])
    groups = trained(df, Ridge(), order_by="week", test_size=4, cv=3).groups
    assert groups.test_rows.to_dict() == {3: 0, 7: 4, 11: 8, 20: 12}
    assert groups.rmse.isna().tolist() == [True, False, False, False] and (groups.status == "ok").all()


def test_a_failure_in_one_group_s_first_window_leaves_the_others_measured():
    df = pd.concat([sales(1, 14 if store == 5 else 10).assign(store=store) for store in range(9)])
    candidates = {"knn": KNeighborsRegressor(5), "mean": DummyRegressor()}
    with pytest.warns(sg.GroupsWarning, match="candidate failed in 1 groups"):
        model = trained(
            df.assign(week=df.index), candidates, order_by="week", test_size=5, cv=2, interval=0.5
        )
    assert model.candidates.xs("knn", level="candidate").rmse.isna().tolist() == [
        store == 5 for store in range(9)
    ]


def test_select_picks_the_candidate_and_the_table_shows_all():
    def too_low(y_true, y_pred):
        return np.mean(y_true > y_pred)

    candidates = {
        "line": Ridge(),
        "high": DummyRegressor(strategy="constant", constant=99),
        "knn": KNeighborsRegressor(99),
    }
    with pytest.warns(sg.GroupsWarning, match="candidate failed"):
        by_rmse, by_own = (
            trained(sales(), candidates, test_size=10, select=select, gate=gate)
            for select, gate in ((None, None), (too_low, "too_low < 0.5"))
        )
    assert set(by_rmse.groups.candidate) == {"line"} and set(by_own.groups.candidate) == {"high"}
    table = by_rmse.candidates
    assert table.index.names == ["store", "candidate"] and len(table) == 18
    assert table[table.chosen].droplevel("candidate").rmse.equals(by_rmse.groups.rmse)
    assert (table.xs("high", level="candidate").rmse > 80).all()
    broken = table.xs("knn", level="candidate")
    assert broken.rmse.isna().all() and broken.error.str.contains("n_neighbors").all()


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (Ridge(), {"cv": 1}, "cv is 1"),
        (Ridge(), {"test_size": 4.0}, "test_size is 4.0"),
        (Ridge(), {"test_size": 0.4, "cv": 3}, "more than all the rows"),
        (Ridge(), {"pool": True}, "Pooling .* held-out rows"),
        (Ridge(), {"interval": 90, "cv": 2}, "interval is 90"),
        (Ridge(), {"interval": 0.9}, "interval .* held-out rows"),
        (LogisticRegression(), {"interval": 0.9, "cv": 2}, "needs a regressor"),
        (LinearSVC(), {"pool": True, "cv": 2}, "LinearSVC gives none"),
    ],
)
def test_options_that_do_not_fit_are_refused(estimator, options, message):
    with pytest.raises(InputError, match=message):
        trained(sales(), estimator, **options)


def test_the_plain_error_chooses_where_the_metric_has_no_value():
    candidates = {"far": Ridge(1e9), "near": Ridge()}
    model = trained(sales(), candidates, test_size=10, select=lambda truth, predicted: np.nan)
    assert set(model.groups.candidate) == {"near"}
