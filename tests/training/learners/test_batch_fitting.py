"""Fitting many groups at once gives each group the estimator that ``fit`` does."""

import warnings

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from scipy.stats import loguniform
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import ElasticNet, Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, RandomizedSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, OneHotEncoder, StandardScaler
from sklearn.svm import SVR
from xgboost import XGBRegressor

from mlflow_spark_groups.frameworks.sklearn import scalers as compilers
from mlflow_spark_groups.training import learners
from mlflow_spark_groups.training.encoder import Encoder
from mlflow_spark_groups.training.learners import fast
from mlflow_spark_groups.training.learners.fast import shortcut
from mlflow_spark_groups.training.learners.fast.shortcut import same
from mlflow_spark_groups.training.learners.fast.stack import Stack
from tests.support.data import assert_close, fit_each, predict_each, sales, trained

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment"), pytest.mark.filterwarnings("ignore")]
NUMBERS, TEXT = ["a", "b", "n", "flag"], ["colour", "shop"]
QUIRKS = [
    lambda df: df.assign(b=0.1),
    lambda df: df.assign(b=2 * df.a),
    lambda df: df.assign(a=df.a * 1e3, b=df.b * 1e-3),
    lambda df: df.assign(a=1.7e9 + df.a),
    lambda df: df.assign(sales=df.sales * 1e6),
    lambda df: df.assign(sales=3.0),
    lambda df: df.assign(a=df.a.mask(df.index == 1)),
    lambda df: df.assign(colour=df.colour.mask(df.index % 3 == 0)),
    lambda df: df.assign(colour=df.colour.mask(df.index >= 0)),
    lambda df: df.assign(shop=[f"shop {i % 19}" for i in df.index]),  # which makes the matrix sparse
    lambda df: df[:1],
    lambda df: df[:4],
]


def untidy(seed, plain=12):
    random, parts = np.random.default_rng(seed), []
    for quirk in [lambda df: df] * plain + QUIRKS:
        count = int(random.integers(20, 200))
        df = pd.DataFrame(random.normal(size=(count, 2)), columns=["a", "b"]).assign(
            n=random.integers(0, 4, count),
            flag=random.random(count) < 0.4,
            colour=random.choice(["red", "", "grün"], count, p=[0.6, 0.39, 0.01]),
            shop=random.choice(["z", "A"], count),
        )
        df = df.assign(store=f"s{len(parts)}", sales=df.a + (df.colour == "red") + random.normal(size=count))
        parts.append(quirk(df))
    return pd.concat(parts, ignore_index=True).astype(dict.fromkeys(TEXT, parts[0].shop.dtype))


@pytest.fixture
def made(monkeypatch):
    """The learners of a job. There is a second if the fast one was withdrawn."""
    found, make = [], learners.learner_for
    monkeypatch.setattr(learners, "learner_for", lambda *given: found.append(make(*given)) or found[-1])
    monkeypatch.setattr(shortcut, "SAVING", 60)  # a busy machine must not decide which path is tested
    return found


def assert_as_fit(df, estimator, features, made, least):
    model = trained(df, estimator, features=features, max_failed=1.0)
    assert len(made) == 1 and made[0].works and made[0].batched >= least
    expected = {}
    for key, rows in df.groupby("store"):
        try:
            own = clone(made[0].estimator).fit(rows[features], rows.sales)
        except ValueError:
            assert model.groups.status[key] == "failed"
            continue
        assert same(model[key], own), key
        expected[key] = pd.Series(own.predict(rows[features]), rows.index)
    predicted = pd.Series(model.predict(kept := df[df.store.isin(expected)]), kept.index)
    for theirs in expected.values():
        if is_classifier(estimator):
            assert predicted[theirs.index].tolist() == theirs.tolist()
        else:
            assert_close(predicted[theirs.index], theirs, 1e-5 if theirs.dtype == np.float32 else 1e-9)
    return model


def one_hot(*steps, remainder="passthrough", **options):
    return make_pipeline(
        make_column_transformer((OneHotEncoder(**options), TEXT), remainder=remainder), *steps
    )


def name(value):
    return "".join(repr(value).split())[:90]


REGRESSORS = [
    make_pipeline(StandardScaler(), ElasticNet(0.05)),
    make_pipeline(MinMaxScaler(clip=True), MaxAbsScaler(), Lasso(0.01, positive=True, selection="random")),
    Lasso(0.1, fit_intercept=False, max_iter=5),
    make_pipeline(StandardScaler(), RandomForestRegressor(2)),
    make_pipeline(MinMaxScaler(), SVR()),
    make_pipeline(StandardScaler(), LGBMRegressor(n_estimators=2, min_child_samples=3, verbose=-1)),
    GridSearchCV(Ridge(), {"alpha": [0.1, 1, 10]}, cv=2),
    GridSearchCV(
        make_pipeline(StandardScaler(), Lasso()),
        [{"lasso__alpha": [50.0, 60.0]}, {"lasso__alpha": [0.5], "standardscaler__with_std": [False]}],
        cv=TimeSeriesSplit(2),
        scoring="neg_mean_squared_error",
        return_train_score=True,
    ),
    make_pipeline(
        StandardScaler(),
        RandomizedSearchCV(
            Ridge(),
            {"alpha": loguniform(0.1, 100)},
            n_iter=2,
            cv=KFold(2, shuffle=True, random_state=1),
            scoring="neg_mean_absolute_error",
        ),
    ),
]


@pytest.mark.parametrize("estimator", REGRESSORS, ids=name)
def test_regressors(estimator, made, request):
    assert_as_fit(untidy(len(request.node.name)), estimator, NUMBERS, made, 12)


@pytest.mark.parametrize(
    ("estimator", "labels"),
    [
        (make_pipeline(StandardScaler(), LogisticRegression()), [False, True, True]),
        (LogisticRegression(), ["low", "mid", "high"]),
        (LogisticRegression(C=20, fit_intercept=False, class_weight="balanced", max_iter=9), [7, -1, 3]),
        (GridSearchCV(LogisticRegression(), {"C": [0.01, 1]}, cv=2), [0.0, 1.0, 1.0]),
        (GridSearchCV(RandomForestClassifier(2), {"max_depth": [1, 3]}, cv=2), ["no", "no", "yes"]),
    ],
    ids=name,
)
def test_classifiers(estimator, labels, made, request):
    df = untidy(len(request.node.name), plain=6)
    df["sales"] = np.array(labels)[np.digitize(df.sales, [0.5, 3.2])]  # some groups lack the third class
    assert_as_fit(df, estimator, NUMBERS, made, 9)


@pytest.mark.parametrize(
    ("estimator", "dtype"),
    [
        (one_hot(Ridge(), handle_unknown="ignore"), None),
        (one_hot(LinearRegression(), drop="first"), object),
        (one_hot(Lasso(0.01), remainder=StandardScaler(), drop="if_binary", sparse_output=False), "category"),
        (one_hot(RandomForestRegressor(2), remainder="drop"), None),
        (one_hot(XGBRegressor(n_estimators=2)), None),
        (GridSearchCV(one_hot(Ridge(), handle_unknown="ignore"), {"ridge__alpha": [1, 30]}, cv=2), None),
        (
            make_pipeline(
                make_column_transformer((OneHotEncoder(), ["n", "flag"]), ("passthrough", [0])), Ridge()
            ),
            None,
        ),
        (
            make_pipeline(
                make_column_transformer(
                    (MinMaxScaler(), make_column_selector(dtype_include="number")),
                    (OneHotEncoder(), make_column_selector(dtype_exclude="number")),
                ),
                Ridge(),
            ),
            None,
        ),
    ],
    ids=name,
)
def test_text_columns(estimator, dtype, made, request):
    df = untidy(len(request.node.name), plain=8)
    assert_as_fit(df.astype(dict.fromkeys(TEXT, dtype)) if dtype else df, estimator, NUMBERS + TEXT, made, 8)


def test_a_groups_sum_has_numpys_own_bits():
    sizes = np.array([1, 7, 8, 9, 127, 128, 129, 1000, 20_000])
    stack = Stack(X := np.random.default_rng(0).normal(size=(3, sizes.sum())), X[0], sizes)
    assert stack.sum(X).tolist() == [
        np.asfortranarray(X[:, span].T).sum(axis=0).tolist() for span in stack.spans
    ]


def test_few_models_are_encoded_and_each_search_keeps_its_choice(made, monkeypatch):
    encoded, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, model: encoded.append(model) or encode(self, model))
    df = sales(300, 30).sample(frac=0.8, random_state=0)
    model = trained(df, GridSearchCV(Ridge(), {"alpha": [0.01, 0.1]}, cv=2))
    assert len(encoded) < 20
    chosen = [f'{{"alpha": {model[key].best_estimator_.alpha}}}' for key in model.groups.index]
    assert model.groups.params.tolist() == chosen and len(set(chosen)) == 2


def test_no_stencil_is_used_where_a_program_computes_on_the_numbers(made, monkeypatch):
    divide = compilers._divide
    monkeypatch.setattr(compilers, "_divide", lambda *given: divide(*given[:-1], True))  # by the reciprocal
    df, estimator = sales(30, 20), make_pipeline(StandardScaler(), Ridge())
    assert_close(trained(df, estimator).predict(df), predict_each(fit_each(df, estimator), df))
    assert len(made) == 1 and made[0].batched > 20


def test_a_solver_that_stops_short_says_so():
    stack = Stack(X := np.random.default_rng(0).normal(size=(3, 40)), X[0] > 0, np.array([20, 20]))
    for estimator in (LogisticRegression(max_iter=1), Lasso(1e-4, max_iter=1, tol=1e-12)):
        fitter = fast.find("Fitter", estimator)(estimator, None)
        with warnings.catch_warnings(action="error"), pytest.raises(ConvergenceWarning):
            list(fitter.fit(Stack(X, stack.y.astype(int), stack.sizes)))


def test_single_precision_is_left_to_fit(made):
    df = untidy(0).astype({"a": "float32", "b": "float32"})
    model = assert_as_fit(df, make_pipeline(StandardScaler(), Lasso(0.1)), ["a", "b"], made, 0)
    assert model["s0"][-1].coef_.dtype == np.float32


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(solver="saga"),
        LogisticRegression(class_weight={0: 2}),
        Lasso(precompute=True),
        make_pipeline(StandardScaler().set_output(transform="pandas"), Ridge()),
        make_pipeline(StandardScaler(), Ridge(), memory="cache"),
        one_hot(Ridge(), min_frequency=2),
        one_hot(Ridge(), drop=np.array(["red", "z"])),
        make_pipeline(make_column_transformer((StandardScaler(), lambda frame: frame.columns[:1])), Ridge()),
        GridSearchCV(Ridge(), {"alpha": [1]}, cv=KFold(shuffle=True)),
        GridSearchCV(Ridge(), {"alpha": [1]}, scoring=["r2", "max_error"], refit="r2"),
        GridSearchCV(Ridge(), {"beta": [1]}),
    ],
    ids=name,
)
def test_what_is_not_known_is_left_to_fit(estimator):
    assert fast.find("Fitter", estimator) is None
