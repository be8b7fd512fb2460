"""Each fast path gives the estimator that ``fit`` does."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.svm import SVR

from mlflow_spark_groups.training import learners
from mlflow_spark_groups.training.learners.fast import (
    array_fit,
    forests,
    linear,
    pipeline,
    shortcut,
    stack,
    stencil,
)
from mlflow_spark_groups.training.learners.fast.shortcut import same
from tests.support.data import assert_close, fit_each, predict_each, sales, trained

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment"), pytest.mark.filterwarnings("ignore")]
FEATURES = ["a", "b", "c", "n"]
QUIRKS = [
    lambda X: X,
    lambda X: X.assign(b=0.1),
    lambda X: X.assign(b=3.0),
    lambda X: X.assign(b=2 * X.a),
    lambda X: X.assign(b=X.a + 1e-7 * X.c),
    lambda X: X.assign(a=X.a * 1e4, b=X.b * 1e-3),
    lambda X: X.assign(a=1.7e9 + X.a),
    lambda X: X.assign(a=1.7e9 + 0.1),
    lambda X: X * 0 + 1,
    lambda X: X.assign(a=1e3 + X.a),
]


def awkward(seed):
    """Groups of one row, of fewer rows than features, with constant, collinear and badly scaled columns."""
    random, parts = np.random.default_rng(seed), []
    for quirk in [QUIRKS[0]] * 4 + QUIRKS:
        for count in (1, 2, 4, 5, 30):
            X = pd.DataFrame(random.normal(size=(count, 3)), columns=FEATURES[:3]).assign(
                n=random.integers(0, 5, count)
            )
            parts.append(quirk(X).assign(store=len(parts), sales=X.a - X.c + random.normal(size=count)))
    return pd.concat(parts, ignore_index=True)


@pytest.fixture
def fitters(monkeypatch):
    made, make = [], learners.learner_for
    monkeypatch.setattr(learners, "learner_for", lambda *arguments: made.append(make(*arguments)) or made[-1])
    return made


LINEAR = [
    Ridge(random_state=0),
    Ridge(1e-3, fit_intercept=False, random_state=0),
    LinearRegression(),
    LinearRegression(fit_intercept=False),
]
SCALERS = [
    StandardScaler(),
    StandardScaler(with_mean=False),
    StandardScaler(with_std=False),
    MinMaxScaler((-1, 2)),
    MaxAbsScaler(),
]


@pytest.mark.parametrize(
    "estimator",
    [
        *LINEAR,
        *(make_pipeline(scaler, model) for scaler in SCALERS for model in LINEAR[::2]),
        RandomForestRegressor(3, max_depth=4, min_samples_leaf=2, oob_score=True, random_state=1),
        RandomForestRegressor(3, bootstrap=False, max_features="sqrt", ccp_alpha=0.01, random_state=1),
        RandomForestClassifier(3, oob_score=True, criterion="entropy", random_state=2),
        ExtraTreesRegressor(3, max_leaf_nodes=5, random_state=3),
        ExtraTreesClassifier(3, bootstrap=True, random_state=4),
        make_pipeline(RobustScaler(), Lasso(0.1, random_state=0)),
        SVR(),
    ],
    ids=lambda estimator: "".join(repr(estimator).split()),
)
def test_the_model_equals_the_estimators_own(estimator, fitters, request, monkeypatch):
    monkeypatch.setattr(shortcut, "SAVING", 60)  # a busy machine must not decide which path is tested
    df = awkward(seed=len(request.node.name))
    if is_classifier(estimator):
        df["sales"] = np.array(["low", "mid", "high"])[np.digitize(df.sales, [-1, 1])]
    model = trained(df, estimator)
    assert len(fitters) == 1, "the fast path was withdrawn"
    assert getattr(fitters[0], "works", True) and getattr(fitters[0], "pieces", fitters[0].taken) > 0, (
        "no fast path"
    )
    for key, rows in df.groupby("store"):
        own = clone(estimator).fit(rows[FEATURES], rows.sales)
        assert same(model[key], own), key
        new = rows.assign(c=rows.c + 0.5)
        if is_classifier(own):
            assert model.predict(new).tolist() == own.predict(new[FEATURES]).tolist()
        else:
            assert_close(model.predict(new), own.predict(new[FEATURES]))


@pytest.mark.parametrize(
    ("estimator", "groups", "size", "width"),
    [
        (Ridge(random_state=0), 12, 5, 1500),
        (make_pipeline(StandardScaler(), LinearRegression()), 12, 5, 1500),
        (RandomForestClassifier(100, max_depth=1, oob_score=True, random_state=0), 2, 1000, 2),
    ],
    ids=["ridge", "least squares", "forest"],
)
def test_many_features_or_classes_take_little_memory(estimator, groups, size, width, fitters, monkeypatch):
    """One matrix of features by features would take 18 MB, and all the trees' answers 32 MB."""
    monkeypatch.setattr(shortcut, "SAVING", 60)
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(groups * size, width))).add_prefix("x")
    df = X.assign(store=X.index // size, sales=X.index % 40 if is_classifier(estimator) else X.x0 + X.x1)
    peaks = []

    def traced(method):
        def call(*arguments):
            tracemalloc.start()
            try:
                return method(*arguments)
            finally:
                peaks.append(tracemalloc.get_traced_memory()[1])
                tracemalloc.stop()

        return call

    monkeypatch.setattr(stencil.Stencil, "stamp", traced(stencil.Stencil.stamp))
    monkeypatch.setattr(linear.Fitter, "fit", traced(lambda *given, fit=linear.Fitter.fit: list(fit(*given))))
    monkeypatch.setattr(forests.Learner, "shortcut", traced(forests.Learner.shortcut))
    model = trained(df, estimator)
    assert len(fitters) == 1 and getattr(fitters[0], "pieces", fitters[0].taken) > 0
    assert max(peaks) < 10_000_000
    for key, rows in df.groupby("store"):
        assert same(model[key], clone(estimator).fit(rows[X.columns], rows.sales))


def test_groups_are_solved_a_few_at_a_time(monkeypatch):
    stacks, fit = [], linear.Fitter.fit
    monkeypatch.setattr(shortcut, "SAVING", 60)
    monkeypatch.setattr(stack, "MOST_VALUES", 300)
    monkeypatch.setattr(linear.Fitter, "fit", lambda self, given: stacks.append(given) or fit(self, given))
    df = sales(60, 20)
    assert_close(trained(df, Ridge()).predict(df), predict_each(fit_each(df, Ridge()), df))
    assert max(map(len, stacks)) > 1 and max(each.X.size for each in stacks) <= 300


def test_the_comparison_sees_small_differences():
    first, second = (fit_each(sales(1), RandomForestRegressor(2, random_state=0))[0] for _ in range(2))
    assert same(first, second)
    second.estimators_[1].tree_.value[-1] += 1e-6
    assert not same(first, second)
    assert not same(Ridge(), LogisticRegression()) and not same(Ridge(), Ridge(alpha=2.0))


@pytest.mark.parametrize("estimator", [Ridge(), RandomForestRegressor(3, random_state=0)])
def test_a_fast_path_that_disagrees_with_the_library_steps_aside(estimator, monkeypatch):
    monkeypatch.setattr(shortcut, "SAVING", 60)
    ridge, draws = linear._ridge, forests.Learner._draws
    monkeypatch.setattr(linear, "_ridge", lambda model, X, y, sizes: ridge(model, X, y * 1.000001, sizes))
    monkeypatch.setattr(forests.Learner, "_draws", lambda self, rows: list(draws(self, rows))[::-1])
    df = sales(30, 20)
    assert_close(trained(df, estimator).predict(df), predict_each(fit_each(df, estimator), df))


def test_a_subclass_is_fitted_and_called_as_it_is():
    class Doubled(Ridge):
        def predict(self, X):
            return 2 * super().predict(X)

    df = sales(20, 10)
    assert_close(trained(df, Doubled()).predict(df), 2 * predict_each(fit_each(df, Ridge()), df))


@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestRegressor(2, monotonic_cst=np.array([-1, 0, 0, 1]), random_state=0),
        RandomForestRegressor(2, max_samples=0.5, random_state=0),
        Ridge(alpha=np.array([2.0])),
        make_pipeline("passthrough", Ridge()),
    ],
)
def test_odd_parameters_are_left_to_fit(estimator):
    df = awkward(0).query("store % 5 == 4")
    model = trained(df, estimator)
    for key, rows in df.groupby("store"):
        assert_close(
            model.predict(rows), clone(estimator).fit(rows[FEATURES], rows.sales).predict(rows[FEATURES])
        )
        assert type(model[key]) is type(estimator)


@pytest.mark.parametrize(
    ("path", "make"),
    [
        (linear, Ridge),
        (pipeline, lambda: make_pipeline(StandardScaler(), Ridge())),
        (forests, lambda: RandomForestRegressor(random_state=0)),
        (array_fit, SVR),
    ],
)
def test_a_parameter_of_a_later_release_is_left_to_fit(path, make):
    estimator = make()
    assert path.knows(estimator)
    (estimator[0] if hasattr(estimator, "steps") else estimator).trim_outliers = None
    assert not path.knows(estimator)


@pytest.mark.parametrize("estimator", [Ridge(), RandomForestRegressor(3, random_state=0)])
def test_a_fast_path_that_raises_steps_aside(estimator, monkeypatch):
    monkeypatch.setattr(shortcut, "SAVING", 60)
    monkeypatch.delattr(linear, "_ridge")
    monkeypatch.delattr(forests, "finite")
    df = sales(30, 20)
    assert_close(trained(df, estimator).predict(df), predict_each(fit_each(df, estimator), df))
