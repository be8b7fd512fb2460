"""Boosters get text as categories, and rows to stop early on. The oracle is the library, called by hand."""

from importlib.util import find_spec
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier, XGBRegressor

import mlflow_spark_groups as sg
from tests.support.data import FEATURES, assert_close, sales, to_spark, trained

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment"), pytest.mark.filterwarnings("ignore")]
needs_catboost = pytest.mark.skipif(not find_spec("catboost"), reason="CatBoost is not installed")
INPUTS = ["price", "shelf"]
SHELVES = ["top", "é", "è", "ê", "007", "nan", None]
LIGHT = LGBMRegressor(n_estimators=5, min_child_samples=2, min_data_per_group=1, verbose=-1, random_state=0)
EXTREME = XGBRegressor(n_estimators=5, random_state=0)
HISTOGRAMS = HistGradientBoostingRegressor(max_iter=5, min_samples_leaf=2, random_state=0)


def shelves(dtype=object):
    """Store 1 never has the top shelf, and store 2 has no shelf at all."""
    df = sales(3, 90)[["store", "price"]]
    chosen = np.random.default_rng(0).integers(len(SHELVES), size=len(df))
    chosen = np.where((df.store == 2) | ((df.store == 1) & (chosen == 0)), len(SHELVES) - 1, chosen)
    return df.assign(
        shelf=pd.Series(np.array(SHELVES, object)[chosen], dtype=dtype), sales=df.price + 3 * chosen
    )


def later(df):
    return df.assign(shelf=np.resize(np.array([*SHELVES, "new"], object), len(df)))


def by_hand(estimator, df, new):
    """With ASCII names for each group's sorted values, and anything else as missing."""
    answers = pd.Series(np.nan, new.index)
    for key, rows in df.groupby("store"):
        codes = {value: f"c{i}" for i, value in enumerate(sorted(rows.shelf.dropna().unique()))}
        kind, wanted = pd.CategoricalDtype(list(codes.values()) or ["c0"]), new[new.store == key]
        X, X_new = (
            part[INPUTS].assign(shelf=part.shelf.map(codes).astype(object).astype(kind))
            for part in (rows, wanted)
        )
        answers[wanted.index] = clone(estimator).fit(X, rows.sales).predict(X_new)
    return answers


@pytest.mark.parametrize("dtype", [object, "string"])
@pytest.mark.parametrize("estimator", [LIGHT, EXTREME, HISTOGRAMS], ids=lambda each: type(each).__name__)
def test_text_reaches_a_booster_as_categories(estimator, dtype):
    df = shelves(dtype)
    info, new = sg.train(df, estimator, group_by="store", target="sales", progress=False), later(df)
    model = sg.load_model(info.model_uri)
    own = clone(estimator).set_params(enable_categorical=True) if estimator is EXTREME else estimator
    expected = by_hand(own, df, new)
    assert model.groups["not_compiled"].isna().all()
    assert_close(model.predict(new), expected, 1e-5)
    assert_close([model.predict(new[i : i + 1])[0] for i in range(24)], expected[:24], 1e-5)
    assert_close(mlflow.pyfunc.load_model(info.model_uri).predict(new).prediction, expected, 1e-5)


@pytest.mark.parametrize("estimator", [LIGHT, EXTREME, HISTOGRAMS], ids=lambda each: type(each).__name__)
def test_a_wrapped_booster_gets_categories_without_being_compiled(estimator):
    df = shelves("string")
    wrapped, new = trained(df, TransformedTargetRegressor(estimator)), later(df)
    assert wrapped.groups["not_compiled"].notna().all()
    expected = trained(df, estimator).predict(new)
    assert_close(wrapped.predict(new), expected, 1e-5)
    assert_close([wrapped.predict(new[i : i + 1])[0] for i in range(24)], expected[:24], 1e-5)


def test_histogram_boosting_keeps_the_commonest_values_that_it_has_bins_for():
    df = shelves().query("store == 0")
    model = trained(df, clone(HISTOGRAMS).set_params(max_bins=3))
    rarest = df.assign(shelf=df.shelf.value_counts().index[-1])
    assert_close(model.predict(rarest), model.predict(df.assign(shelf=None)))
    assert len(model[0]._preprocessor.named_transformers_["encoder"].categories_[0]) == 4  # with the null


def test_on_spark_each_candidate_gets_text_in_its_own_form(spark, tmp_path):
    df = shelves().assign(price=lambda d: d.price.round())
    df["sales"] = df.sales.where(df.store != 2, df.price.abs() * 50)
    candidates = {"line": make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge(50)), "trees": EXTREME}
    options = {"group_by": "store", "target": "sales", "test_size": 0.2, "progress": False}
    info = sg.train(to_spark(spark, df, tmp_path), candidates, **options)
    model, new = sg.load_model(info.model_uri), later(df).reset_index()
    assert model.candidates["error"].isna().all()
    scored = model.transform(to_spark(spark, new, tmp_path)).toPandas().sort_values("index")
    assert_close(scored.prediction, model.predict(new), 1e-5)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", [LGBMRegressor, XGBRegressor])
def test_the_last_tenth_of_the_training_rows_stops_a_booster(kind, weighted):
    df = sales(2, 110).assign(day=lambda d: -d.index, w=lambda d: 1 + d.index % 5 * weighted)
    booster = kind(early_stopping_rounds=2, learning_rate=0.9, n_estimators=60, verbosity=0, random_state=0)
    options = {"order_by": "day", "test_size": 10, "refit": False, "weight": "w" if weighted else None}
    model = trained(df, make_pipeline(StandardScaler(), booster), features=FEATURES, **options)
    for key, rows in df.sort_values("day").groupby("store"):
        first, last, scaler = rows[:90], rows[90:100], StandardScaler().fit(rows[FEATURES][:90])
        weights = {"eval_sample_weight" if kind is LGBMRegressor else "sample_weight_eval_set": [last.w]}
        own = clone(booster).fit(
            scaler.transform(first[FEATURES]),
            first.sales,
            sample_weight=first.w,
            eval_set=[(scaler.transform(last[FEATURES]), last.sales)],
            **weights,
        )
        (ours,), (theirs,) = (each.evals_result_.values() for each in (model[key][-1], own))
        assert_close(*ours.values(), *theirs.values(), 1e-5)
        assert_close(model.predict(rows), own.predict(scaler.transform(rows[FEATURES])), 1e-5)


@pytest.mark.parametrize("kind", [LGBMClassifier, XGBClassifier])
def test_a_class_that_comes_last_is_learnt_by_a_search_that_stops_early(kind):
    df = sales(1, 60).assign(sales=[0, 1] * 28 + [2] * 4)
    search = GridSearchCV(
        kind(early_stopping_rounds=2, n_estimators=5, verbosity=0), {"max_depth": [1]}, cv=2
    )
    assert trained(df, search).classes_.tolist() == [0, 1, 2]


def test_a_group_of_one_row_still_gets_a_booster():
    df = sales(1, 1)
    assert_close(trained(df, XGBRegressor(early_stopping_rounds=2)).predict(df), df.sales, 1e-5)


@needs_catboost
def test_catboost_takes_its_lists_and_text_with_nulls_and_writes_no_files(tmp_path, monkeypatch):
    from catboost import CatBoostRegressor

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # as a Spark task sets it
    df = shelves().assign(aisle=lambda d: pd.array(d.index % 3, "Int64")).query("store < 2")
    df.loc[df.index[::9], "aisle"] = None
    settings = {"iterations": 30, "monotone_constraints": {"price": 1}, "early_stopping_rounds": 2}
    model, new = trained(df, CatBoostRegressor(cat_features=["aisle"], **settings)), later(df)
    assert not Path("catboost_info").exists() and model[0].get_params()["thread_count"] == 1

    def spelt(rows):
        return rows[[*INPUTS, "aisle"]].astype({"shelf": object, "aisle": object}).fillna("<null>")

    for key, rows in df.groupby("store"):
        own = CatBoostRegressor(cat_features=["aisle", "shelf"], verbose=False, thread_count=1, **settings)
        own.fit(spelt(rows[:81]), rows.sales[:81], eval_set=(spelt(rows[81:]), rows.sales[81:]))
        assert_close(model.predict(new[new.store == key]), own.predict(spelt(new[new.store == key])))


@needs_catboost
def test_catboost_classifies_inside_a_search():
    from catboost import CatBoostClassifier

    df = shelves().assign(sales=lambda d: np.where(d.shelf.isna() ^ (d.price > 1), "low", "high"))
    search = GridSearchCV(CatBoostClassifier(iterations=20, cat_features=[1]), {"depth": [2]}, cv=2)
    for estimator in (search, make_pipeline(search.estimator)):
        model = trained(df, estimator)
        assert (model.predict(df) == df.sales).mean() > 0.8 and model.predict_proba(later(df)).shape == (
            270,
            2,
        )


@pytest.mark.parametrize("kind", ["text", "category", "ordered"])
def test_lightgbm_s_own_list_of_categories_is_not_taken_for_the_frame_s(kind):
    df, columns = sales(1, 300)[["store", "price"]], ["price", "hour", "code"]
    hour, code = np.random.default_rng(0).integers(6, size=(2, len(df)))
    df = df.assign(hour=hour, code=(100 * code).astype(str), sales=df.price + hour % 2 + 3 * (code % 3))
    typed = df.astype({"code": pd.CategoricalDtype(ordered=kind == "ordered")})
    estimator = clone(LIGHT).set_params(categorical_feature=[1])
    expected = clone(estimator).fit(typed[columns], df.sales).predict(typed[columns])
    given = df if kind == "text" else typed
    assert_close(trained(given, estimator, features=columns).predict(given), expected)
