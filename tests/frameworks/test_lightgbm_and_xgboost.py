"""LightGBM and XGBoost, against their own predictions."""

import pickle

import lightgbm as lgb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost as xgb
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.errors import InputError, ScoringError
from mlflow_spark_groups.frameworks import entries, lightgbm, xgboost
from mlflow_spark_groups.pack.code import pickling
from tests.compiled import oracle
from tests.compiled.oracle import Compiled, mixed, numbers, target

pytestmark = oracle.MARKS
LGB = {
    "n_estimators": 6,
    "min_child_samples": 5,
    "min_data_per_group": 5,
    "cat_smooth": 1,
    "verbose": -1,
    "n_jobs": 1,
}
XGB = {"n_estimators": 6, "max_depth": 4, "n_jobs": 1, "enable_categorical": True}
CATEGORIES = dict.fromkeys(["city", "size"], "category")


def make(name, **options):
    return getattr(lgb, name)(**LGB | options) if name[0] == "L" else getattr(xgb, name)(**XGB | options)


def fit(model, train, kind):
    extra = {"group": [len(train)]} if "Ranker" in type(model).__name__ else {}
    return model.fit(train, target(train, kind), **extra)


def compiled(model, frame, own=None):
    """XGBoost computes in float32."""
    final = model[-1] if hasattr(model, "steps") else model
    return Compiled(model, frame, 1e-5 if "xgboost" in type(final).__module__ else 1e-9, own)


def own_method(model):
    return lambda rows, method: frameworks.of(model).predict(model, rows, method, {})


def ascii_only(frame):
    return frame.replace({"city": {"Zürich": "Zurich", "東京": "Tokyo"}})


def check_numbers(model, own=None):
    rows, subject = numbers(2), compiled(model, numbers(0), own)
    subject.check_shapes(numbers(3, holes=0.2))
    # XGBoost's estimators take infinity, and its DMatrix does not.
    subject.check(oracle.awkward(rows), answered=0.7, steps_aside="xgboost" in type(model).__module__)
    subject.check(oracle.on_thresholds(model, rows))
    return subject


ESTIMATORS = [
    *((name, "three") for name in (*lightgbm.CLASSES, *xgboost.CLASSES) if name != "Booster"),
    ("LGBMClassifier", "text"),
    ("LGBMClassifier", "bool"),
    ("XGBClassifier", "two"),
    ("XGBRegressor", "several"),
]


@pytest.mark.parametrize(("name", "kind"), ESTIMATORS)
@pytest.mark.parametrize("holes", [0, 0.2])
def test_estimators(name, kind, holes):
    subject = check_numbers(fit(make(name), numbers(1, holes=holes), kind))
    for dtypes in oracle.DTYPES:
        subject.check(oracle.typed(numbers(4), dtypes))


def kind_for(objective):
    if any(word in objective for word in ("multi", "lambdarank", "xendcg")):
        return "three"
    return (
        "two" if any(word in objective for word in ("binary", "rank", "entropy", "logistic")) else "positive"
    )


@pytest.mark.parametrize("objective", lightgbm.LINKS)
def test_lightgbm_boosters(objective):
    train, kind = numbers(5, holes=0.1), kind_for(objective)
    settings = {"objective": objective, "num_class": 3 if "multi" in objective else 1, "sigmoid": 0.7, **LGB}
    booster = lgb.train(settings, lgb.Dataset(train, target(train, kind), group=[len(train)]))
    check_numbers(booster)
    check_numbers(lgb.Booster(model_str=booster.model_to_string()), own_method(booster))


@pytest.mark.parametrize("objective", xgboost.LINKS)
def test_xgboost_boosters(objective):
    train, kind = numbers(6, holes=0.1), kind_for(objective)
    settings = {"objective": objective, "nthread": 1, "quantile_alpha": 0.8}
    settings |= {"num_class": 3} if "multi" in objective else {}
    booster = xgb.train(settings, xgb.DMatrix(train, target(train, kind), group=[len(train)]), 5)
    check_numbers(booster, lambda rows, _: booster.predict(xgb.DMatrix(rows)))
    assert (own_method(booster)(train, "predict") == booster.predict(xgb.DMatrix(train))).all()


@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [
        ("LGBMRegressor", {"boosting_type": "dart"}, "number"),
        ("LGBMRegressor", {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}, "number"),
        ("LGBMClassifier", {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}, "three"),
        ("LGBMRegressor", {"use_missing": False}, "number"),
        ("LGBMRegressor", {"objective": "tweedie"}, "positive"),
        ("LGBMClassifier", {"sigmoid": 1.3, "class_weight": "balanced"}, "two"),
        ("LGBMClassifier", {"objective": "cross_entropy"}, "two"),
        (
            "XGBRegressor",
            {"tree_method": "exact", "gamma": 20, "enable_categorical": False, "max_depth": 6},
            "number",
        ),
        ("XGBRegressor", {"grow_policy": "lossguide", "max_leaves": 7, "base_score": 3}, "number"),
        ("XGBRegressor", {"missing": 2.0}, "number"),
        ("XGBRegressor", {"missing": 0}, "number"),
        ("XGBRegressor", {"objective": "count:poisson"}, "positive"),
        ("XGBClassifier", {"objective": "multi:softmax"}, "three"),
        ("XGBClassifier", {"scale_pos_weight": 3, "num_parallel_tree": 2}, "two"),
    ],
)
def test_options(name, options, kind):
    check_numbers(fit(make(name, **options), numbers(7, holes=0 if "missing" in options else 0.1), kind))


@pytest.mark.parametrize("name", ["LGBMRegressor", "XGBRegressor"])
def test_a_constant_target(name):
    train = numbers(8)
    compiled(fit(make(name), train, "one"), train).check(numbers(9, holes=0.1), answered=1)


def test_xgboost_drops_leaves_that_float32_cannot_add():
    train = numbers(10, rows=40)
    model = make("XGBRegressor", n_estimators=500, max_depth=1, learning_rate=0.002)
    compiled(model.fit(train, 2**20 + 10 * target(train)), train).check(train, answered=1)


@pytest.mark.parametrize(("task", "kind"), [("Regressor", "number"), ("Classifier", "three")])
def test_early_stopping(task, kind):
    train, held = numbers(11), numbers(12)
    held_out = [(held, target(held, kind)[::-1])]
    light = make(f"LGBM{task}", n_estimators=30, early_stopping_round=3)
    light.fit(train, target(train, kind), eval_set=held_out)
    extreme = make(f"XGB{task}", n_estimators=30, early_stopping_rounds=3)
    extreme.fit(train, target(train, kind), eval_set=held_out, verbose=False)
    assert (
        light.best_iteration_ < 20 and extreme.best_iteration + 1 < extreme.get_booster().num_boosted_rounds()
    )
    for model in (light, light.booster_, extreme):
        check_numbers(model)
    check_numbers(extreme.get_booster(), lambda rows, _: extreme.get_booster().predict(xgb.DMatrix(rows)))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("LGBMRegressor", "number"),
        ("LGBMClassifier", "text"),
        ("XGBRegressor", "number"),
        ("XGBClassifier", "two"),
    ],
)
@pytest.mark.parametrize("holes", [0, 0.1])
@pytest.mark.parametrize("numeric", [False, True])
def test_pandas_categories(name, kind, holes, numeric):
    def frame(seed, **options):
        rows = mixed(seed, **options).drop(columns="d").assign(d=0.5 * (np.arange(160) % 2))
        rows = ascii_only(rows) if name[0] == "X" else rows
        return rows.assign(c=(rows["c"] * 7).astype("Int64")) if numeric else rows.assign(c=rows["c"] + 0.5)

    def as_categories(rows):
        rows = rows.astype(CATEGORIES)
        return rows.assign(c=pd.Categorical(rows["c"].astype(object).tolist())) if numeric else rows

    model = fit(make(name), as_categories(frame(13, holes=holes)), kind)
    assert entries.compile_model(model, list(frame(0))).head.terms.categories
    compiled(model, frame(0)).check(as_categories(frame(14, holes=0.1)), answered=0.95)
    # As plain values, which is how Spark and JSON bring them. What an unseen one means is left to XGBoost.
    subject = compiled(model, frame(0), own_method(model))
    subject.check(frame(15, holes=0.1, unseen=True), answered=0.6, steps_aside=name[0] == "X")
    subject.check(frame(16, holes=1), answered=0)


def test_features_whose_values_are_codes():
    train, kinds = numbers(17, holes=0.1), ["q", "q", "c", "c"]
    light = make("LGBMRegressor").fit(train, target(train), categorical_feature=["c", "d"])
    extreme = make("XGBRegressor", feature_types=kinds).fit(train.to_numpy(), target(train))
    for model in (light, extreme):
        assert entries.compile_model(model, list(train)).head.terms.categories
        subject = compiled(model, train, own_method(model))
        subject.check(mixed(18, holes=0.1, unseen=True)[list(train)], answered=1)
        subject.check(oracle.awkward(train), answered=0.6, steps_aside=True)


@pytest.mark.parametrize("name", ["LGBMRegressor", "XGBRegressor"])
@pytest.mark.parametrize("on_array", [False, True])
def test_a_category_column_is_its_values_to_a_model_of_numbers(name, on_array):
    train, rows = numbers(19), numbers(20).query("c > 1")
    model = make(name).fit(train.to_numpy() if on_array else train, target(train))
    expected = model.predict(rows.to_numpy() if on_array else rows)
    assert (own_method(model)(rows.astype({"c": "category"}), "predict") == expected).all()
    compiled(model, train, own_method(model)).check(rows.astype({"c": "category"}), answered=1)


@pytest.mark.parametrize("name", ["LGBMRegressor", "XGBRegressor"])
@pytest.mark.parametrize("sparse", [0, 1])
def test_after_a_column_transformer(name, sparse):
    train = mixed(21, holes=0.1)
    encoder = (OneHotEncoder(handle_unknown="ignore"), ["city", "size"])
    joiner = make_column_transformer(encoder, remainder="passthrough", sparse_threshold=sparse)
    subject = compiled(fit(make_pipeline(joiner, make(name)), train, "number"), train)
    subject.check(mixed(22, holes=0.1, unseen=True), answered=1)
    subject.check(oracle.awkward(train), answered=0.7, steps_aside=True)


@pytest.mark.parametrize("name", ["LGBMRegressor", "XGBRegressor"])
def test_categories_through_pandas_output(name):
    train, rows = (ascii_only(mixed(seed, holes=0.1)).astype(CATEGORIES) for seed in (23, 24))
    joiner = make_column_transformer((MaxAbsScaler(), ["b"]), remainder="passthrough").set_output(
        transform="pandas"
    )
    compiled(fit(make_pipeline(joiner, make(name)), train, "number"), train).check(rows, answered=1)


def test_lightgbm_rounds_an_array_of_large_integers():
    train = numbers(25).assign(e=2**26 + np.arange(120))
    joiner = make_column_transformer(("passthrough", ["e"]))
    model = make_pipeline(joiner, make("LGBMRegressor")).fit(train, np.arange(120))
    compiled(model, train).check(train, answered=0, steps_aside=True)


def test_lightgbm_finds_columns_with_spaces_in_their_names():
    train = numbers(26)
    named = train.add_prefix("unit ")
    model = make("LGBMRegressor").fit(named, target(train))
    shuffled = named[named.columns[::-1]]
    compiled(model, shuffled, lambda rows, _: model.predict(rows[named.columns])).check(shuffled, answered=1)
    assert (own_method(model)(shuffled, "predict") == model.predict(named)).all()


def squared_error(truth, guess):
    return guess - truth, np.ones(len(truth))


@pytest.mark.parametrize(
    ("name", "options", "kind", "words"),
    [
        ("LGBMRegressor", {"linear_tree": True}, "number", "linear_tree=True"),
        ("LGBMRegressor", {"zero_as_missing": True}, "number", "zero_as_missing=True"),
        ("LGBMRegressor", {"reg_sqrt": True}, "number", "'regression sqrt'"),
        ("LGBMRegressor", {"objective": squared_error}, "number", "'custom'"),
        ("LGBMClassifier", {"objective": "multiclassova"}, "three", "multiclassova"),
        ("LGBMClassifier", {"pred_early_stop": True}, "two", "pred_early_stop"),
        ("LGBMClassifier", {"sigmoid": 1 / 3}, "two", "sigmoid"),
        ("LGBMClassifier", {}, "one", "saw 1 of the classes"),
        ("XGBRegressor", {"booster": "dart", "rate_drop": 0.5}, "number", "booster='dart'"),
        ("XGBRegressor", {"booster": "gblinear"}, "number", "booster='gblinear'"),
        ("XGBRegressor", {"multi_strategy": "multi_output_tree"}, "several", "multi_output_tree"),
        ("XGBClassifier", {"objective": "binary:hinge"}, "two", "'binary:hinge'"),
    ],
)
def test_what_does_not_compile_says_why_and_still_predicts(name, options, kind, words):
    train = numbers(27)
    model = fit(make(name, **options), train, kind)
    entry = entries.encode(model, list(train), seen := set())
    assert words in entry.not_compiled
    with pickling.decoding(seen):  # the custom objective is stored apart from the model
        loaded = entries.decode(entry)
    assert (own_method(loaded)(train, "predict") == model.predict(train)).all()


def test_other_models_that_do_not_compile():
    train = mixed(28).astype(CATEGORIES)
    assert "ASCII" in oracle.reason(fit(make("XGBRegressor"), train, "number"), train)
    ordered = train.assign(size=train["size"].cat.as_ordered())
    assert "does not record" in oracle.reason(fit(make("LGBMRegressor"), ordered, "number"), train)
    train = numbers(29).astype({"c": "category"})
    swapped = make("LGBMRegressor").fit(train, target(train), categorical_feature=["d"])
    assert "does not record" in oracle.reason(swapped, train)
    assert (own_method(swapped)(train, "predict") == swapped.predict(train)).all()
    train = numbers(30)
    assert "one class" in oracle.reason(make("XGBClassifier").fit(train, np.zeros(len(train))), train)
    assert "several targets" in oracle.reason(make("XGBClassifier").fit(train, train[["a", "d"]] > 0), train)
    scaled = make_pipeline(OneHotEncoder(), MaxAbsScaler(), make("XGBRegressor"))
    assert "scales a sparse matrix" in oracle.reason(fit(scaled, train, "number"), train)


def test_a_booster_has_no_probabilities():
    train = numbers(31)
    with pytest.raises(InputError, match="Booster has no predict_proba"):
        own_method(fit(make("LGBMClassifier"), train, "two").booster_)(train, "predict_proba")


@pytest.mark.parametrize("name", ["LGBMRegressor", "XGBRegressor"])
def test_loading_obeys_mlflows_switch(name, monkeypatch):
    train = numbers(32)
    entry = entries.encode(fit(make(name), train, "number"), list(train), set())
    monkeypatch.setenv("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "false")
    with pytest.raises(ScoringError, match="MLFLOW_ALLOW_PICKLE_DESERIALIZATION"):
        entries.decode(entry)


WRAPPERS = {
    "alone": lambda model: model,
    "pipeline": lambda model: make_pipeline(MaxAbsScaler(), model),
    "search": lambda model: GridSearchCV(make_pipeline(MaxAbsScaler(), model), {}, cv=2),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", ["LGBMRegressor", "XGBRegressor"])
def test_leaves_are_not_stored_twice(name, wrapper):
    train = numbers(33, rows=300)
    last = make(name, n_estimators=30)
    model = fit(WRAPPERS[wrapper](last), train, "number")
    expected = model.predict(train)
    entry = entries.encode(model, list(train), set())
    assert len(pa.compress(entry.data, "zstd")) < 0.8 * len(pa.compress(pickle.dumps(model), "zstd"))
    assert (entries.decode(entry).predict(train) == expected).all() and (
        model.predict(train) == expected
    ).all()


@pytest.mark.parametrize("name", ["LGBMRegressor", "XGBRegressor"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32"])
def test_categories_of_each_integer_type(name, dtype):
    values = np.iinfo(dtype).max - numbers(34)["c"].astype(dtype)
    train = numbers(34)[["a", "b"]].assign(c=values.astype("category"))
    model = make(name).fit(train, target(numbers(34)))
    compiled(model, train).check(train, answered=1)
    assert (own_method(model)(train.astype({"c": "int64"}), "predict") == model.predict(train)).all()


class Prepared(lgb.LGBMRegressor):
    def predict(self, X):
        return super().predict(X.assign(c=X["c"].str.len()))


def test_a_subclass_gets_its_rows_untouched():
    train = numbers(35)
    model = Prepared(**LGB).fit(train, target(train))
    rows = train.assign(c="abc").astype({"c": object})
    assert "Prepared has no compiled form" in oracle.reason(model, train)
    assert (own_method(model)(rows, "predict") == model.predict(rows)).all()
