"""Fits scikit-learn pipelines, and writes each with the `mleap` package into the folder that is the argument.

It is a program because importing that package changes scikit-learn's classes. Beside each bundle it leaves the
rows to score and the pipeline's own answers.
"""

import sys
from pathlib import Path

import mleap.sklearn.base
import mleap.sklearn.ensemble.forest
import mleap.sklearn.logistic
import mleap.sklearn.pipeline  # noqa: F401
import numpy as np
import pandas as pd
from mleap.sklearn.extensions.data import Imputer
from mleap.sklearn.preprocessing.data import FeatureExtractor, LabelEncoder, ReshapeArrayToN1
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import Binarizer, MinMaxScaler, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

FEATURES = ["a", "b", "c", "d"]


def rows(seed):
    random = np.random.default_rng(seed)
    df = pd.DataFrame(random.normal(1, 2, (300, 4)), columns=FEATURES)
    return df.assign(
        gaps=df.a.mask(df.b > 2), city=pd.Series(random.choice(["Oslo", "Rome", "Lima"], 300), dtype=object)
    )


def numbers(*transformers):
    """The steps that assemble and transform the numeric columns, and the name of their output."""
    steps = [FeatureExtractor(input_scalars=FEATURES, output_vector="vector", output_vector_items=FEATURES)]
    for transformer in transformers:
        transformer.mlinit(prior_tf=steps[-1])
        steps.append(transformer)
    return steps, getattr(steps[-1], "output_features", "vector")


def cities():
    extractor = FeatureExtractor(input_scalars=["city"], output_vector="unused", output_vector_items=["city"])
    indexer = LabelEncoder(input_features=["city"], output_features="index")
    encoder = OneHotEncoder(sparse_output=False)
    encoder.mlinit(prior_tf=indexer, output_features="dummies")
    return [extractor, indexer, ReshapeArrayToN1(), encoder], "dummies"


def gaps():
    assembler = FeatureExtractor(input_scalars=["filled"], output_vector="vector")
    assembler.skip_fit_transform = True  # the imputer's output has lost its column's name
    return [Imputer(input_features="gaps", output_features="filled"), assembler], "vector"


def export(folder, name, preparation, model, target):
    steps, features = preparation
    is_tree = hasattr(model, "max_depth")
    model.mlinit(features, "prediction", *([FEATURES] if is_tree else []))
    pipeline = Pipeline([(step.name, step) for step in (*steps, model)])
    pipeline.mlinit()
    pipeline.fit(rows(0), target).serialize_to_bundle(str(folder), name, init=True)
    answers = {"prediction": pipeline.predict(rows(1)).ravel()}
    if hasattr(model, "predict_proba"):
        answers["probability"] = pipeline.predict_proba(rows(1))
    np.savez(folder / name, **answers)


def main(folder):
    df = rows(0)
    value = (df.a - 2 * df.b + df.c * df.d + (df.city == "Rome")).to_numpy()
    column = value[:, None]  # the exporter fails on a linear regression with a 1-D target
    two, three = (value > 0).astype(int), np.digitize(value, [-2, 2])
    forest = {"n_estimators": 4, "max_depth": 5, "random_state": 0}
    cases = {
        "linear": (numbers(), LinearRegression(), column),
        "standard_scaler": (numbers(StandardScaler()), LinearRegression(), column),
        "min_max_scaler": (numbers(MinMaxScaler()), LinearRegression(), column),
        "categories": (cities(), LinearRegression(), column),
        "imputer": (gaps(), LinearRegression(), column),
        "logistic": (numbers(StandardScaler()), LogisticRegression(), two),
        "multinomial": (numbers(StandardScaler()), LogisticRegression(), three),
        "tree": (numbers(), DecisionTreeRegressor(random_state=0), value),
        "tree_classifier": (numbers(), DecisionTreeClassifier(max_depth=4, random_state=0), three),
        "forest": (numbers(StandardScaler()), RandomForestRegressor(**forest), value),
        "forest_classifier": (numbers(), RandomForestClassifier(**forest), three),
        "binarizer": (numbers(Binarizer()), LinearRegression(), column),
    }
    for name, case in cases.items():
        export(folder, name, *case)
    rows(1).to_parquet(folder / "rows.parquet")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
