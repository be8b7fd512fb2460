"""What an adapter reads off a fitted model: its columns' names, its nulls and its classes."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, VotingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

import mlflow_spark_groups as sg
from mlflow_spark_groups import frameworks
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.frameworks.verification import disagreement
from tests.compiled.oracle import MARKS, mixed, numbers, target

pytestmark = MARKS
X, Y = numbers(0).rename(columns={"a": "unit price"}), target(numbers(0))
LIGHT = {"n_estimators": 3, "n_jobs": 1, "verbose": -1}
WRAPPERS = [
    lambda inner: make_pipeline("passthrough", inner),
    lambda inner: GridSearchCV(make_pipeline(None, inner), {}, cv=2),
    lambda inner: TransformedTargetRegressor(make_pipeline("passthrough", inner)),
    lambda inner: VotingRegressor([("only", inner)]),
]


def predict(model, rows):
    return frameworks.of(model).predict(model, rows, "predict", {})


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize(
    "inner", [Ridge(), lgb.LGBMRegressor(**LIGHT), xgb.XGBRegressor(n_estimators=3, n_jobs=1)]
)
def test_a_wrapped_model_binds_by_name(wrap, inner):
    model, turned = wrap(inner).fit(X, Y), X.iloc[:, ::-1]
    assert (predict(model, turned) == model.predict(X)).all()
    entry = entries.encode(model, list(turned), set())
    assert bool(entry.flat) == (wrap in WRAPPERS[:2])
    assert disagreement(model, entry, list(turned), turned) is None


def test_a_wrapped_booster_gets_its_categories_back():
    plain = mixed(0)
    train = plain.astype({"city": "category", "size": "category"})
    model = GridSearchCV(lgb.LGBMRegressor(**LIGHT), {}, cv=2).fit(train, target(train))
    assert (predict(model, plain) == model.predict(train)).all()


def test_statsmodels_binds_by_name():
    sm, train = pytest.importorskip("statsmodels.api"), numbers(0)
    named, slim = sm.OLS(Y, train).fit(), sm.OLS(Y, train).fit()
    assert list(slim.params.index) == list(train)
    slim.remove_data()
    for model in (named, slim, sm.OLS.from_formula("y ~ b + np.exp(a)", train.assign(y=Y)).fit()):
        assert (predict(model, train.iloc[:, ::-1]) == model.predict(train)).all()
    unnamed = sm.OLS(pd.Series(Y), train.to_numpy()).fit()
    assert frameworks.of(unnamed).features(unnamed) is None


class Cat:
    """Names its columns as CatBoost does, and reads them by position."""

    def __init__(self, names):
        self.feature_names_ = names

    def predict(self, rows):
        return rows.iloc[:, 0]


@pytest.mark.parametrize(("names", "read"), [(["c", "b"], "c"), (["0", "1"], "b"), (None, "b")])
def test_feature_names_in_the_style_of_catboost(names, read):
    assert predict(Cat(names), X[["b", "c"]]).equals(X[read])


def spellings(steps, **nulls):
    frame = pd.DataFrame({name: pd.Series(["x", "y", "x", *v], dtype=object) for name, v in nulls.items()})
    model = GridSearchCV(make_pipeline(*steps, Ridge()), {}, cv=[([0, 1, 2, 3, 4], [0, 1])])
    model.fit(frame.assign(n=[1.0, 2, 3, 4, 5]), np.arange(5.0))
    return frameworks.of(model).null_spellings(model)


def test_an_encoder_shows_how_nulls_were_spelt():
    nulls = {"a": [None, "x"], "b": [np.nan, "x"], "both": [None, np.nan], "full": ["x", "y"]}
    assert spellings([OneHotEncoder()], **nulls) == {"a": "none", "b": "nan"}
    turned = make_column_transformer(
        ("passthrough", ["full", "b"]), ("drop", ["both"]), remainder="passthrough"
    )
    assert spellings(["passthrough", turned, OneHotEncoder()], **nulls) == {"a": "none", "b": "nan"}


@pytest.mark.parametrize(
    ("marker", "null", "spelling"),
    [(None, None, "none"), (pd.NA, pd.NA, "na"), (np.nan, np.nan, "nan"), (np.nan, None, "none")],
)
def test_an_imputer_shows_it_unless_an_encoder_knows_better(marker, null, spelling):
    text = make_pipeline(SimpleImputer(missing_values=marker, strategy="constant"), OrdinalEncoder())
    joiner = make_column_transformer((SimpleImputer(), ["n"]), (text, ["a"]))
    assert spellings([joiner], a=[null, "y"]) == {"a": spelling}


def test_other_models_show_no_spelling():
    for model in (Ridge().fit(X, Y), Ridge().fit(X.to_numpy(), Y), Cat(["a"])):
        assert frameworks.of(model).null_spellings(model) == {}


@pytest.mark.parametrize(
    ("make", "label"),
    [
        (lambda: lgb.LGBMClassifier(**LIGHT), 1),
        (lambda: make_pipeline(SimpleImputer(), lgb.LGBMClassifier(**LIGHT)), 1),
        (lambda: xgb.XGBClassifier(n_estimators=3, n_jobs=1), 0),
        (lambda: HistGradientBoostingClassifier(max_iter=3), 1),
    ],
)
def test_a_group_with_one_class(make, label, tmp_path):
    rows = numbers(0)
    models = {1: make().fit(rows, target(rows, "two")), 2: make().fit(rows, np.full(len(rows), label))}
    sg.save_model(models, tmp_path / "pack", group_by="store")
    pack, both = sg.load_model(tmp_path / "pack"), pd.concat([rows.assign(store=key) for key in models])
    expected = np.vstack([models[1].predict_proba(rows), np.eye(2)[[label] * len(rows)]])
    np.testing.assert_allclose(pack.predict_proba(both), expected, atol=1e-6)
    assert (pack.predict(rows.assign(store=2)) == label).all()
