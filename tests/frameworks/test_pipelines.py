"""Each scikit-learn transformer that compiles, against the pipeline's own predictions."""

import numpy as np
import pandas as pd
import pytest
from sklearn import clone, config_context
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    StandardScaler,
)

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.frameworks.sklearn.transformers import STEPS
from tests.compiled import oracle
from tests.compiled.oracle import NUMBERS, Compiled, mixed, numbers, target

pytestmark = oracle.MARKS
TEXT = ["city", "size"]
NUMERIC_STEPS = [
    StandardScaler(),
    StandardScaler(with_mean=False),
    StandardScaler(with_std=False),
    RobustScaler(),
    RobustScaler(with_centering=False, unit_variance=True),
    MinMaxScaler(),
    MinMaxScaler((-0.3, 0.7), clip=True),
    MaxAbsScaler(),
    SimpleImputer(),
    SimpleImputer(strategy="median", add_indicator=True, missing_values=pd.NA),
    SimpleImputer(strategy="most_frequent"),
    FunctionTransformer(),
    make_pipeline(SimpleImputer(add_indicator=True), "passthrough", StandardScaler()),
    make_column_transformer(
        (MinMaxScaler(), [0]), (SimpleImputer(strategy="most_frequent"), [2]), remainder="passthrough"
    ),
]


def hot(**options):
    return OneHotEncoder(**{"handle_unknown": "ignore", "sparse_output": False} | options)


def ordinal(**options):
    return OrdinalEncoder(
        **{"handle_unknown": "use_encoded_value", "unknown_value": -1, "encoded_missing_value": -2} | options
    )


def fit(train, *steps, kind="number", output="default"):
    return clone(make_pipeline(*steps)).set_output(transform=output).fit(train, target(train, kind))


def test_every_transformer_is_covered():
    assert {type(step).__name__ for step in [*NUMERIC_STEPS, hot(), ordinal()]} == set(STEPS)


@pytest.mark.parametrize("step", NUMERIC_STEPS, ids=lambda step: type(step).__name__)
@pytest.mark.parametrize("fitted", ["float64", "float32"])
def test_numeric_steps_round_as_they_do_themselves(step, fitted):
    # The head has float64 weights, so it shows any difference in float32 rounding.
    train, rows = numbers(1, holes=0.1), numbers(2)
    steps = fit(train.astype(fitted), step, MaxAbsScaler(), SimpleImputer(), Ridge())[:-1]
    head = Ridge().fit(steps.transform(train).astype(float), target(train))
    compiled = Compiled(make_pipeline(steps, head), train)
    compiled.check_shapes(numbers(3, holes=0.2))
    compiled.check(oracle.awkward(rows), answered=0.5)
    joins = any(word in repr(step) for word in ("add_indicator", "ColumnTransformer"))
    for dtypes in oracle.DTYPES:
        compiled.check(oracle.typed(rows, dtypes), answered=0 if joins else 1, steps_aside=joins)
    compiled.check(numbers(4, holes=0.2).astype("float32"), answered=0 if joins else 1, steps_aside=joins)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("strategy", ["mean", "most_frequent", "constant"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_imputer_that_saw_an_empty_column(strategy, keep):
    train = numbers(5, holes=0.1).assign(c=np.nan)
    imputer = SimpleImputer(strategy=strategy, fill_value=0.1, keep_empty_features=keep, add_indicator=True)
    compiled = Compiled(fit(train, imputer, Ridge()), train)
    compiled.check(numbers(6, holes=0.2), answered=1)
    compiled.check(numbers(6, holes=0.2).astype("float32"), answered=1)


ENCODERS = [
    hot(),
    hot(sparse_output=True),
    hot(handle_unknown="error", drop="first", dtype=int),
    hot(drop="if_binary", dtype=np.float32),
    hot(drop=["oslo", "l", 2.0, 1.0], dtype=bool),
    hot(min_frequency=12),
    hot(handle_unknown="infrequent_if_exist", min_frequency=12, drop="first"),
    hot(handle_unknown="infrequent_if_exist", max_categories=2, drop="if_binary"),
    hot(handle_unknown="infrequent_if_exist", max_categories=1, drop=None),
    hot(handle_unknown="warn", max_categories=3),
    hot(categories=[["Oslo", "", "Bergen"], ["xl", "m"], [1, 3, 77], [0]]),
    ordinal(),
    ordinal(dtype=np.int16, min_frequency=12),
    ordinal(max_categories=3, unknown_value=50, encoded_missing_value=60),
    ordinal(unknown_value=np.nan, encoded_missing_value=np.nan),
    OrdinalEncoder(),
    make_pipeline(SimpleImputer(strategy="most_frequent"), hot()),
    make_pipeline(SimpleImputer(strategy="most_frequent", add_indicator=True), ordinal(min_frequency=12)),
]


@pytest.mark.parametrize("encoder", ENCODERS, ids=lambda step: type(step).__name__)
@pytest.mark.parametrize("holes", [0, 0.1])
def test_encoders(encoder, holes):
    train, rows = mixed(7, holes=holes), mixed(8, holes=0.05, unseen=True)
    joiner = make_column_transformer((encoder, [*TEXT, "c", "d"]), (SimpleImputer(), ["a", "b"]))
    finish = [SimpleImputer()] if "Ordinal" in repr(encoder) else []
    compiled = Compiled(fit(train, joiner, *finish, Ridge()), train)
    aside = "warn" in repr(encoder) or "Imputer" in repr(encoder)
    compiled.check_shapes(train)
    compiled.check(rows, answered=0.3, steps_aside=aside)
    compiled.check(rows.astype(dict.fromkeys([*TEXT, "c"], "category")), answered=0.3, steps_aside=aside)
    compiled.check(mixed(9).astype({"c": "int8", "d": "Int64", "city": "string", "size": object}))
    compiled.check(oracle.awkward(train), answered=0.3, steps_aside=aside)


def test_categories_that_are_integers_or_booleans():
    train, rows = (mixed(seed, unseen=seed > 9).astype({"c": "int64", "d": bool}) for seed in (9, 10))
    compiled = Compiled(fit(train, make_column_transformer((hot(), ["c", "d"])), Ridge()), train)
    compiled.check(rows, answered=1)
    compiled.check(rows.astype({"c": "float32", "d": "int8"}), answered=1)


def test_a_column_with_one_category_or_none():
    train, rows = mixed(11).assign(city="Oslo", c=np.nan), mixed(12, holes=0.2)
    joiner = make_column_transformer((hot(drop="first"), ["city"]), (hot(), ["c"]), ("passthrough", ["b"]))
    Compiled(fit(train, joiner, Ridge()), train).check(rows, answered=1)


def test_none_as_a_category_is_not_nan():
    train = mixed(13).astype({"city": object})
    train.loc[::5, "city"] = None
    model = fit(train, make_column_transformer((hot(), TEXT)), Ridge())
    Compiled(model, train).check(mixed(14, holes=0.2), answered=1)


FILLED = make_pipeline(SimpleImputer(strategy="constant", fill_value="none"), hot())
SCALED = make_pipeline(SimpleImputer(), StandardScaler())
JOINERS = [
    make_column_transformer((FILLED, TEXT), (SCALED, NUMBERS)),
    make_column_transformer((hot(), [-1, 4]), ("drop", [0]), (SCALED, [2]), remainder="passthrough"),
    make_column_transformer((ordinal(), [False] * 4 + [True] * 2), remainder=SCALED),
    make_column_transformer((SCALED, slice("a", "c")), (hot(), slice(4, None)), (hot(), [])),
    make_column_transformer(
        (FILLED, make_column_selector(dtype_exclude="number")), (SCALED, make_column_selector("^[abc]$"))
    ),
    make_column_transformer(
        (make_column_transformer((hot(), [1]), (SCALED, [0])), ["a", "size"]), (SCALED, ["a"])
    ),
    ColumnTransformer(
        [("text", hot(), TEXT), ("scaled", SCALED, ["a"]), ("kept", "passthrough", ["b", "d"])],
        transformer_weights={"text": 3, "scaled": 0.1, "kept": 1.7},
    ),
    make_pipeline(
        make_column_transformer((SimpleImputer(strategy="most_frequent"), TEXT), remainder=SimpleImputer()),
        make_column_transformer((hot(), [0, 1]), remainder=StandardScaler()),
    ),
]


@pytest.mark.parametrize("joiner", JOINERS, ids=range(len(JOINERS)))
@pytest.mark.parametrize("output", ["default", "pandas"])
def test_column_transformers(joiner, output):
    train, rows = mixed(15, holes=0.1), mixed(16, holes=0.1, unseen=True)
    compiled = Compiled(fit(train, joiner, RobustScaler(), Ridge(), output=output), train)
    compiled.check_shapes(rows)
    compiled.check(oracle.awkward(rows), answered=0.5)
    for dtypes in oracle.DTYPES[::2] if output == "pandas" else oracle.DTYPES[1::2]:
        compiled.check(oracle.typed(mixed(17), dtypes), answered=0, steps_aside=True)


def test_the_usual_pipeline_takes_float32():
    train = mixed(18, holes=0.1)
    compiled = Compiled(fit(train, JOINERS[0], StandardScaler(), LogisticRegression(), kind="text"), train)
    compiled.check(oracle.typed(mixed(19, holes=0.1), oracle.DTYPES[0]), answered=1)


def test_a_later_step_selects_by_name_from_pandas_output():
    train = mixed(20, holes=0.1)
    first = make_column_transformer(
        (SCALED, ["c", "a"]), remainder="passthrough", verbose_feature_names_out=False
    )
    second = make_column_transformer((hot(), ["size"]), ("passthrough", ["b", "a"]))
    Compiled(fit(train, first, second, Ridge(), output="pandas"), train).check(
        mixed(21, holes=0.1), answered=1
    )


@pytest.mark.parametrize(
    "scaler", [None, StandardScaler(with_mean=False), MaxAbsScaler(), RobustScaler(with_centering=False)]
)
@pytest.mark.parametrize(
    ("head", "kind"),
    [
        (RandomForestRegressor(3, random_state=0), "number"),
        (GradientBoostingClassifier(n_estimators=3), "two"),
    ],
)
def test_sparse_output(scaler, head, kind):
    train = mixed(22)
    joiner = make_column_transformer(
        (hot(sparse_output=True), TEXT), remainder="passthrough", sparse_threshold=1
    )
    model = fit(train, joiner, scaler, head, kind=kind)
    assert model[0].sparse_output_
    compiled = Compiled(model, train)
    compiled.check(mixed(23, holes=0.1, unseen=True), answered=0.6)  # trees refuse NaN in a sparse matrix
    compiled.check(oracle.awkward(train), answered=0.5)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (PCA(), "PCA has no compiled form"),
        (FunctionTransformer(np.abs), "runs a Python function"),
        (SimpleImputer(missing_values=-1), "missing_values=-1"),
        (make_pipeline(hot(sparse_output=True), SimpleImputer()), "sparse output"),
        (make_pipeline(hot(dtype=np.float32), StandardScaler()), "dtype=float32"),
        (ordinal(dtype=np.float16), "dtype=float16"),
        (ColumnTransformer([("x", "passthrough", ["a"])], transformer_weights={"x": 2}), "the weight 2"),
        (make_column_transformer((StandardScaler(copy=False), ["a"]), ("passthrough", ["a"])), "copy=False"),
    ],
)
def test_what_does_not_compile_says_why(step, words):
    train = numbers(24, rows=20)
    assert words in oracle.reason(fit(train, step, Ridge()), train)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (pd.date_range("2020", periods=20), "dates"),
        (pd.date_range("2020", periods=20).date, "a category is a date"),
        (2**53 + np.arange(20), "too large"),
    ],
)
def test_categories_that_a_program_cannot_hold(values, words):
    train = numbers(25, rows=20).assign(odd=values)
    assert words in oracle.reason(fit(train, make_column_transformer((hot(), ["odd"])), Ridge()), train)


def test_a_pipeline_that_starts_with_passthrough_is_not_bound_by_position():
    train = numbers(26)
    model = fit(train, "passthrough", make_column_transformer((StandardScaler(), ["a"])), Ridge())
    Compiled(model, train).check(train)
    turned = train[["d", "c", "b", "a"]]
    Compiled(model, turned, own=lambda rows, _: model.predict(rows[list(train)])).check(turned)


def test_pandas_output_as_a_global_setting():
    train = mixed(27, holes=0.1)
    with config_context(transform_output="pandas"):
        model = clone(make_pipeline(JOINERS[0], StandardScaler(), Ridge())).fit(train, target(train))
        Compiled(model, train).check(mixed(28, holes=0.1, unseen=True), answered=1)


@pytest.mark.parametrize("step", [StandardScaler(), NUMERIC_STEPS[-1]], ids=["scaler", "columns"])
def test_a_pipeline_fitted_on_an_array(step):
    train = numbers(29)
    model = clone(make_pipeline(step, Ridge())).fit(train.to_numpy(), target(train))
    compiled = Compiled(
        model, train, own=lambda rows, method: frameworks.of(model).predict(model, rows, method, {})
    )
    compiled.check(numbers(30), answered=1)
    for dtypes in oracle.DTYPES:
        compiled.check(oracle.typed(numbers(30), dtypes), answered=0, steps_aside=True)


@pytest.mark.parametrize(
    "encoder",
    [
        OneHotEncoder(handle_unknown="ignore"),
        OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2),
    ],
)
def test_a_text_column_that_held_only_nulls_takes_text(encoder):
    train = mixed(25).assign(city=np.full(160, np.nan, object))
    joiner = make_column_transformer((encoder, ["city"]), ("passthrough", ["b"]))
    oracle.Compiled(fit(train, joiner, Ridge()), train).check(mixed(26, holes=0.2))
