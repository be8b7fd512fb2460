"""Every supported estimator, through every interface, against its own predict."""

import warnings

import mlflow
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from pyspark.sql import functions as F
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, OneHotEncoder, RobustScaler, StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils import all_estimators, get_tags
from xgboost import XGBClassifier, XGBRegressor

import mlflow_spark_groups as sg
from mlflow_spark_groups.frameworks.sklearn import HEADS, unsupervised
from tests.support.data import assert_close, to_spark

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore")]
FEATURES = ["unit price", "a.b", "count"]
NOT_COMPILED = {"SVR": SVR(), "KNN": KNeighborsRegressor(2), "Bayes": GaussianNB()}


def small(kind):
    wanted = {"n_estimators": 4, "random_state": 0, "cv": 2, "max_subpopulation": 50}
    wanted |= {"max_iter": 5, "min_samples_leaf": 3} if "Hist" in kind.__name__ else {}
    return kind(**{name: value for name, value in wanted.items() if name in kind().get_params()})


def estimators():
    one_hot = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["count"]), remainder=SimpleImputer()
    )
    return {
        **{
            name: small(kind)
            for name, kind in all_estimators()
            if name in HEADS.keys() - unsupervised.HEADS.keys() and "MultiTask" not in name
        },
        **{
            type(s).__name__: make_pipeline(SimpleImputer(), s, DecisionTreeRegressor(random_state=0))
            for s in (StandardScaler(), MinMaxScaler(), RobustScaler(), MaxAbsScaler())
        },
        "by name": make_pipeline(one_hot, Ridge(random_state=0)),
        "imputed logistic": make_pipeline(SimpleImputer(), LogisticRegression(random_state=0)),
        "search": GridSearchCV(Ridge(random_state=0), {"alpha": [0.1, 10]}, cv=2),
        **{
            kind.__name__: kind(n_estimators=4, min_child_samples=3, verbose=-1, n_jobs=1, random_state=0)
            for kind in (LGBMRegressor, LGBMClassifier)
        },
        **{
            kind.__name__: kind(n_estimators=4, n_jobs=1, random_state=0)
            for kind in (XGBRegressor, XGBClassifier)
        },
        **NOT_COMPILED,
    }


def rows(count, seed):
    random = np.random.default_rng(seed)
    df = pd.DataFrame({"unit price": random.normal(size=count).round(1), "a.b": random.normal(size=count)})
    return df.assign(count=random.integers(0, 4, count), **{"the.key": np.arange(count) % 2})


def takes_nan(estimator):
    return hasattr(estimator, "steps") or get_tags(estimator).input_tags.allow_nan


def hard_rows(own):
    """Ordinary rows; values on a tree's thresholds and beside them; nulls if the model takes them."""
    df = rows(12, seed=1).drop(columns="the.key").astype({"count": "Int64"})
    tree = getattr(np.ravel(getattr(own, "estimators_", [own]))[0], "tree_", None)
    if tree is not None:
        cuts = np.resize(tree.threshold[tree.feature == 0], 3)
        df.loc[:8, "unit price"] = np.r_[
            cuts, np.nextafter(cuts, 9), np.nextafter(cuts.astype(np.float32), np.float32(9))
        ]
    if takes_nan(own):
        df.loc[9, "a.b"], df.loc[10, "count"] = np.nan, pd.NA
    return df


def as_floats(df):
    return df[FEATURES].astype(float)


@pytest.fixture(scope="module", params=["regressors", "classifiers"])
def family(request, tracking_uri, tmp_path_factory):
    """Each estimator trained into a pack of its own, then all in one pack, with the oracle's answers."""
    folder, classify = tmp_path_factory.mktemp("family"), request.param == "classifiers"
    mlflow.set_tracking_uri(tracking_uri)
    mlflow.set_experiment(experiment_id=mlflow.create_experiment(str(folder), str(folder / "artifacts")))
    df = rows(80, seed=0)
    df["y"] = np.exp(0.5 * df["unit price"]) + df["count"] + df["a.b"] ** 2
    if classify:  # the second group never sees class 2
        df["y"] = np.digitize(df.y, [2.5, 4]).clip(0, 2 - df["the.key"])
    packed, cases = {}, []
    for name, estimator in estimators().items():
        if is_classifier(estimator) != classify:
            continue
        with warnings.catch_warnings(action="ignore"):
            model = sg.load_model(
                sg.train(df, estimator, group_by="the.key", target="y", progress=False).model_uri
            )
            assert model.groups.not_compiled.notna().all() == (name in NOT_COMPILED), name
            for key, own_rows in df.groupby("the.key"):
                own = clone(estimator).fit(own_rows[FEATURES], own_rows.y)
                packed[name, key], new = model[key], hard_rows(own)
                proba = np.zeros((len(new), 3))
                if hasattr(own, "predict_proba"):
                    proba[:, own.classes_] = own.predict_proba(as_floats(new))
                new = new.assign(
                    name=name, expected=own.predict(as_floats(new)), proba=list(proba), **{"the.key": key}
                )
                assert_close(model.predict(new), new.expected, tolerance(name))
                cases.append(new)
    example = df[FEATURES].head(2)
    info = sg.log_model(packed, group_by=["name", "the.key"], features=FEATURES, input_example=example)
    return info.model_uri, pd.concat(cases).sample(frac=1, random_state=0, ignore_index=True), classify


def tolerance(name):
    return 1e-5 if name.startswith("XGB") else 1e-9


def check(scored, expected="expected"):
    for name, own in scored.groupby("name"):
        assert_close(np.stack(own.prediction), np.stack(own[expected]), tolerance(name))


INPUTS = ["name", "the.key", *FEATURES]


@pytest.mark.parametrize("count", [0, 1, None])
def test_without_spark(family, count):
    uri, cases, _ = family
    df = cases.iloc[:count]
    shuffled = df[INPUTS[::-1]].astype({"count": float if df["count"].hasnans else int})
    for prediction in (
        sg.load_model(uri).predict(df),
        sg.load_model(uri).transform(df).prediction.to_numpy(),
        mlflow.pyfunc.load_model(uri).predict(shuffled).prediction.to_numpy(),
    ):
        assert prediction.shape == (len(df),)
        check(df.assign(prediction=prediction))


@pytest.mark.parametrize("count", [0, 1, None])
def test_on_spark(family, count, spark, tiny_batches, tmp_path):
    uri, cases, _ = family
    df = to_spark(spark, cases, tmp_path).limit(len(cases) if count is None else count)
    udf = mlflow.pyfunc.spark_udf(spark, uri)
    for scored in (
        sg.load_model(uri).transform(df),
        df.withColumn("prediction", udf(F.struct(*(f"`{name}`" for name in INPUTS[::-1])))),
    ):
        result = pd.DataFrame([row.asDict() for row in scored.collect()], columns=scored.columns)
        assert len(result) == len(cases.iloc[:count])
        check(result)


def test_probabilities_line_up_across_groups(family, spark, tmp_path):
    uri, cases, classify = family
    model = sg.load_model(uri)
    if not classify:
        with pytest.raises(sg.GroupsError, match="Probabilities need classifiers"):
            model.predict_proba(cases)
        return
    cases = cases[cases.proba.map(np.any)]
    assert model.classes_.tolist() == [0, 1, 2]
    check(cases.assign(prediction=list(model.predict_proba(cases))), "proba")
    df = to_spark(spark, cases, tmp_path)
    udf = mlflow.pyfunc.spark_udf(spark, sg.log_model(model, method="predict_proba").model_uri)
    by_udf = df.withColumn("prediction", udf(F.struct(*(f"`{name}`" for name in INPUTS))))
    for scored in (model.transform(df, method="predict_proba"), by_udf):
        assert dict(scored.dtypes)["prediction"] == "array<double>"
        check(scored.select("name", "proba", "prediction").toPandas(), "proba")
