"""Comparing a compiled form with its model. `Compiled` shows on every model that it raises no false alarm."""

import copy
import warnings

import lightgbm
import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.frameworks.verification import disagreement
from tests.compiled.oracle import MARKS, NUMBERS, mixed, numbers, target

pytestmark = MARKS


def after(change, model, frame, rows=None):
    """The verdict on a model that has changed since it was compiled, and not before."""
    entry = entries.encode(model, list(frame), set())
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert disagreement(model, entry, list(frame), rows) is None
    assert not caught
    change(model := copy.deepcopy(model))
    return disagreement(model, entry, list(frame), rows)


def test_a_threshold_behind_a_scaler_is_probed():
    X = numbers(0) * 1e3 + 1e7
    model = make_pipeline(StandardScaler(), DecisionTreeRegressor(max_depth=2)).fit(X, target(numbers(0)))

    def move(model):
        model[-1].tree_.threshold[0] += 0.01

    assert "differs from its predict on" in after(move, model, X)


def test_the_way_of_missing_values_is_probed():
    X = numbers(0, holes=0.2)

    def turn(model):
        model.estimators_[0].tree_.missing_go_to_left[:] ^= 1

    assert after(turn, RandomForestRegressor(3, max_depth=3, random_state=0).fit(X, target(X)), X)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e12])
def test_a_rare_category_is_probed_at_any_scale(scale):
    X = mixed(0)
    encoder = make_column_transformer((OneHotEncoder(), ["city", "size"]), (StandardScaler(), NUMBERS))

    def nudge(model):
        model[-1].coef_[5] += scale * 1e-2

    assert after(nudge, make_pipeline(encoder, Ridge()).fit(X, target(X) * scale), X)


def test_probabilities_are_compared():
    X = numbers(0)

    def sharpen(model):  # the labels stay
        model.coef_, model.intercept_ = model.coef_ * 1.001, model.intercept_ * 1.001

    assert "predict_proba" in after(sharpen, LogisticRegression().fit(X, target(X, "text")), X)


def test_given_rows_are_compared():
    X = numbers(0) + 1000

    def clip(model):
        model.predict = lambda rows: Ridge.predict(model, rows.clip(upper=900))

    model = Ridge().fit(X, target(numbers(0)))
    assert after(clip, model, X) is None
    assert after(clip, model, X, X[NUMBERS[::-1]].assign(store=1))


def test_another_library_s_model_is_told_apart():
    X = mixed(0).astype({"city": "category", "size": "category"})
    model, other = (lightgbm.LGBMRegressor(n_estimators=n, n_jobs=1, verbose=-1) for n in (5, 6))
    entry = entries.encode(model.fit(X, target(X)), list(X), set())
    assert disagreement(model, entry, list(X), X) is None
    assert disagreement(other.fit(X, target(X)), entry, list(X))


def test_ties_nulls_and_refused_rows_raise_no_alarm():
    X = mixed(0, holes=0.2)[["city", "size"]].astype(object)
    X, y = X.where(X.notna(), None), np.arange(len(X)) % 3
    model = make_pipeline(OneHotEncoder(), RandomForestClassifier(6, n_jobs=2, random_state=0)).fit(X, y)
    entry = entries.encode(model, list(X), set())
    for rows in (X, X[:0], mixed(1, holes=0.2, unseen=True)):
        assert disagreement(model, entry, list(X), rows) is None
