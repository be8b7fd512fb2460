"""Each scikit-learn estimator that compiles, against its own predictions."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from sklearn import model_selection
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.utils import all_estimators, get_tags

from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.frameworks.sklearn import HEADS, SEARCHES, gradient_boosting, trees, unsupervised
from tests.compiled import oracle
from tests.compiled.oracle import Compiled, numbers, target

pytestmark = [*oracle.MARKS, pytest.mark.filterwarnings("ignore::FutureWarning")]
ESTIMATORS = dict(all_estimators())
SMALL = {"n_estimators": 5, "cv": 2, "Cs": 2, "max_subpopulation": 50, "random_state": 0}


def make(name, **options):
    model = ESTIMATORS[name]()
    small = {**SMALL, "max_iter": 6, "min_samples_leaf": 5} if name.startswith("Hist") else SMALL
    return model.set_params(**{key: small[key] for key in small if key in model.get_params()} | options)


def targets(name):
    tags = get_tags(ESTIMATORS[name]())
    if tags.estimator_type == "classifier":
        return ["bool", "text"]
    several = ["several"] if tags.target_tags.multi_output else []
    return several if name.startswith("MultiTask") else ["positive", *several]


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in HEADS if name not in unsupervised.HEADS for kind in targets(name)],
)
def test_an_estimator_predicts_as_it_does_itself(name, kind):
    train, rows = numbers(len(name)), numbers(1)
    model = make(name).fit(train, target(train, kind))
    compiled = Compiled(model, train)
    compiled.check_shapes(rows)
    compiled.check(oracle.awkward(rows), answered=0.5)
    for dtypes in oracle.DTYPES[len(name) % 3 :: 3]:
        compiled.check(oracle.typed(rows, dtypes))
    if name in trees.HEADS | gradient_boosting.HEADS:
        compiled.check(oracle.on_thresholds(model, rows))


@pytest.mark.parametrize(
    "name", ["LinearRegression", "Ridge", "SGDRegressor", "LogisticRegression", "ExtraTreesRegressor"]
)
def test_a_model_fitted_in_float32(name):
    train, rows = numbers(2).astype(np.float32), numbers(3).astype(np.float32)
    model = make(name).fit(train, target(train, targets(name)[0]))
    Compiled(model, train, tolerance=1e-5).check(rows)


@pytest.mark.parametrize(("dtype", "offset", "tolerance"), [("float32", 1e4, 1e-5), ("float64", 1e10, 1e-9)])
def test_terms_that_cancel_are_left_to_the_model(dtype, offset, tolerance):
    train = numbers(4)
    shifted = (train + offset).astype(dtype)
    Compiled(Ridge().fit(shifted, target(train)), shifted, tolerance).check(shifted, answered=0)


@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [
        ("TweedieRegressor", {"power": 1.5}, "positive"),
        ("TweedieRegressor", {"power": 0, "link": "log"}, "positive"),
        ("LinearRegression", {"fit_intercept": False}, "several"),
        ("LogisticRegression", {"solver": "liblinear"}, "two"),
        ("SGDClassifier", {"loss": "log_loss", "alpha": 10}, "two"),
        ("SGDClassifier", {"loss": "log_loss", "alpha": 10, "average": True}, "three"),
        ("LinearSVC", {"multi_class": "crammer_singer", "max_iter": 50, "C": 0.01}, "two"),
        ("DecisionTreeClassifier", {}, "one"),
        ("RandomForestClassifier", {}, "one"),
        ("RandomForestClassifier", {"class_weight": "balanced", "n_estimators": 2}, "three"),
        ("RandomForestRegressor", {"monotonic_cst": [1, 0, 0, 0], "ccp_alpha": 0.01}, "number"),
        ("DecisionTreeRegressor", {"max_leaf_nodes": 9, "criterion": "absolute_error"}, "number"),
        ("GradientBoostingRegressor", {"loss": "huber", "subsample": 0.5}, "number"),
        ("GradientBoostingRegressor", {"loss": "quantile", "learning_rate": 0.37}, "number"),
        ("GradientBoostingRegressor", {"n_estimators": 60, "n_iter_no_change": 1, "tol": 1}, "number"),
        ("GradientBoostingRegressor", {"init": "zero"}, "number"),
        ("GradientBoostingClassifier", {"loss": "exponential"}, "two"),
        ("GradientBoostingClassifier", {"init": "zero"}, "three"),
        ("HistGradientBoostingRegressor", {"loss": "poisson"}, "positive"),
        ("HistGradientBoostingRegressor", {"loss": "gamma", "early_stopping": True}, "positive"),
        ("HistGradientBoostingRegressor", {"loss": "quantile", "quantile": 0.8}, "number"),
        ("HistGradientBoostingRegressor", {"min_samples_leaf": 500}, "number"),
    ],
)
def test_options(name, options, kind):
    train = numbers(5)
    Compiled(make(name, **options).fit(train, target(train, kind)), train).check(numbers(6))


@pytest.mark.parametrize(
    "name", [name for name in {**trees.HEADS, **gradient_boosting.HEADS} if name[0] != "G"]
)
def test_missing_values_in_training(name):
    train, rows = numbers(7, holes=0.2), numbers(8, holes=0.3)
    compiled = Compiled(make(name).fit(train, target(train, targets(name)[0])), train)
    compiled.check(rows, answered=1)
    compiled.check(oracle.awkward(rows), answered=0.5)
    compiled.check(rows.astype({"a": "Float64", "c": "Int64"}), answered=1)


@pytest.mark.parametrize("name", ["Ridge", "RandomForestRegressor", "HistGradientBoostingRegressor"])
def test_a_group_of_one_row(name):
    train = numbers(9, rows=1)
    Compiled(make(name).fit(train, [3.5]), train).check(numbers(10))


@pytest.mark.parametrize("holes", [0, 0.15])
@pytest.mark.parametrize("chosen", ["from_dtype", ["size", "c"], [2, 4]])
@pytest.mark.parametrize(("name", "kind"), [("Regressor", "number"), ("Classifier", "text")])
def test_histogram_boosting_with_categories(name, kind, chosen, holes):
    kept = {"from_dtype": ["city", "size"], "size": ["size"]}.get(
        chosen if chosen == "from_dtype" else chosen[0], ["city"]
    )
    train = oracle.mixed(11, holes=holes)
    rows = oracle.mixed(12, holes=0.1, unseen=True)
    y = target(train, kind)
    train = train[oracle.NUMBERS + kept]
    rows = rows[oracle.NUMBERS + kept]
    categories = dict.fromkeys([*kept, "c"], "category")
    model = make(f"HistGradientBoosting{name}", categorical_features=chosen).fit(train.astype(categories), y)
    assert entries.compile_model(model, list(train)).head.terms.categories
    compiled = Compiled(model, train)
    compiled.check(rows, answered=1)
    compiled.check(rows.astype(categories), answered=1)
    compiled.check(oracle.awkward(rows), answered=0.5)


@pytest.mark.parametrize("name", sorted(SEARCHES))
def test_a_search_is_its_best_estimator(name):
    train = numbers(13)
    search = getattr(model_selection, name)(Ridge(), {"alpha": [1, 100]}, cv=2).fit(train, target(train))
    Compiled(search, train).check(numbers(14))


def test_columns_bind_by_name():
    train = numbers(15)
    model = Ridge().fit(train[["c", "a"]], target(train))
    Compiled(model, train, own=lambda rows, _: model.predict(rows[["c", "a"]])).check(numbers(16))


class Doubled(Ridge):
    def predict(self, X):
        return 2 * super().predict(X)


@pytest.mark.parametrize(
    ("model", "kind", "words"),
    [
        (Doubled(), "number", "Doubled has no compiled form"),
        (make("KNeighborsRegressor"), "number", "KNeighborsRegressor has no compiled form"),
        (make("GradientBoostingRegressor", init=LinearRegression()), "number", "given as init"),
        (make("GradientBoostingRegressor", init=DummyRegressor()), "number", "given as init"),
        (make("GradientBoostingRegressor", learning_rate=0), "number", "learning_rate=0"),
        (make("HistGradientBoostingClassifier"), "one", "saw one class"),
        (make("RidgeClassifier"), "labels", "several targets"),
        (make("RandomForestClassifier"), "labels", "several targets"),
    ],
)
def test_what_does_not_compile_says_why(model, kind, words):
    train = numbers(17)
    y = (train[["a", "d"]] > 0).to_numpy() if kind == "labels" else target(train, kind)
    assert words in oracle.reason(model.fit(train, y), train)


def test_a_model_of_other_columns_does_not_compile():
    train = numbers(18)
    assert "not fitted" in oracle.reason(Ridge(), train)
    assert "another number" in oracle.reason(Ridge().fit(train.to_numpy()[:, :2], target(train)), train)
    assert "otherwise" in oracle.reason(Ridge().fit(train.add_prefix("x"), target(train)), train)


def test_boosted_trees_are_not_stored_twice():
    train = numbers(19, rows=200)
    model = GradientBoostingRegressor(n_estimators=40, random_state=0).fit(train, target(train))
    entry = entries.encode(model, list(train), set())
    stored = sum(len(pa.compress(part, "zstd")) for part in (entry.data, *entry.flat[:2]))
    assert stored < len(pa.compress(pickle.dumps(model), "zstd"))
