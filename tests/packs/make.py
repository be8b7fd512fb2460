"""Makes the packs that every later release must still open: ``python -m tests.packs.make``.

Run it once, when a format version is new. The expected predictions and arrays are the models' own.

``recorded/v1.json`` holds the arrays of the models that release 0.1 loads from ``v1``.
"""

import datetime
import decimal
import json
import tempfile
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingRegressor,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVR

import mlflow_spark_groups as sg
from mlflow_spark_groups.pack.manifest import FORMAT
from tests.packs import arrays
from tests.support.data import FEATURES, fit_each, predict_each, sales

DATA = sales(2, 30).assign(kind=lambda d: np.where(d.promo > 0, "a", "b"))
ROWS = DATA[:8].drop(columns="sales")
AWKWARD_ROWS = pd.DataFrame(
    {
        "day": [datetime.date(2024, 2, 29), datetime.date(1969, 12, 31)] * 2,
        "code": ["007", None] * 2,
        "rate": [decimal.Decimal("1.10"), decimal.Decimal("-0.01")] * 2,
        "size": pd.Categorical(["m", "s", None, "l"], ["s", "m", "l"], ordered=True),
        "count": pd.array([2**53 + 1, None, 4, 7], "Int64"),
        "flag": pd.array([True, None, False, True], "boolean"),
        "weight": np.array([0.1, 0.2, 0.3, 0.4], np.float32),
        "sold": pd.date_range("2024-03-30 12:00", periods=4, freq="13h", tz="Europe/Oslo"),
    }
)
# Each term changes, or raises, if its column arrives as another type.
AWKWARD_CODE = """
def predict(slope, rows):
    terms = rows["size"].cat.codes + (rows["count"] % 10).fillna(-1) + 20 * rows.flag.fillna(True)
    return slope * (terms + rows.sold.dt.hour + rows.weight.dtype.itemsize).astype(float)
"""


def fitted():
    from lightgbm import LGBMRegressor
    from xgboost import XGBRegressor

    encoders = make_column_transformer((OneHotEncoder(), ["kind"]), (StandardScaler(), FEATURES))
    forests = fit_each(DATA, RandomForestRegressor(2, max_depth=3))
    yield "linear", fit_each(DATA, make_pipeline(encoders, Ridge()), [*FEATURES, "kind"]), {}
    yield "forest", forests, {}
    yield "scoring_only", forests, {"scoring_only": True}
    yield "classifier", fit_each(DATA.assign(sales=DATA.kind), RandomForestClassifier(2, max_depth=2)), {}
    inside = {
        "lightgbm": LGBMRegressor(n_estimators=2, min_child_samples=5, verbose=-1),
        "histograms": HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=5, max_bins=8),
    }
    for name, last in inside.items():
        yield name, fit_each(DATA, last), {}
        yield f"{name}_pipeline", fit_each(DATA, make_pipeline(StandardScaler(), last)), {}
    yield "xgboost", fit_each(DATA, XGBRegressor(n_estimators=2, max_depth=2)), {}
    yield "pickle", fit_each(DATA, SVR()), {}


def others(folder, scratch):
    import torch
    from pyspark.ml import Pipeline, feature, regression
    from pyspark.sql import SparkSession

    mlflow.set_tracking_uri(f"sqlite:///{scratch}/mlflow.db")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("packs", f"{scratch}/artifacts"))
    info = sg.train(
        DATA[DATA.store == 0], Ridge(), group_by="store", target="sales", features=FEATURES, fallback=True
    )
    sg.save_model(sg.load_model(info.model_uri), folder / "fallback")
    yield "fallback", fit_each(DATA, Ridge())[0].predict(ROWS[FEATURES])

    options = {"features": FEATURES, "test_size": 15, "pool": True, "interval": 0.8}
    alike = DATA.assign(sales=DATA.price + np.random.default_rng(0).normal(size=len(DATA)))
    pooled = sg.load_model(sg.train(alike, Ridge(), group_by="store", target="sales", **options).model_uri)
    sg.save_model(pooled, folder / "pooled")
    weights, parent = (
        pooled.groups.own_weight[ROWS.store].to_numpy(),
        pooled.fallback().predict(ROWS[FEATURES]),
    )
    assert (weights < 1).all()
    yield "pooled", weights * predict_each(pooled, ROWS) + (1 - weights) * parent

    further = {
        "isolation": IsolationForest(n_estimators=3),
        "clusters": KMeans(2),
        "mlp": MLPRegressor(hidden_layer_sizes=3),
    }
    for name, estimator in further.items():
        sg.save_model(models := fit_each(DATA, estimator), folder / name, group_by="store")
        yield name, predict_each(models, ROWS)

    (scratch / "kept_line.py").write_text("def predict(slope, rows):\n    return slope * rows.price\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(scratch)
        from kept_line import predict

        options = {"features": ["price"], "predict": predict, "code_paths": [scratch / "kept_line.py"]}
        sg.save_model({0: 2.0, 1: 3.0}, folder / "function", group_by="store", **options)
    yield "function", ROWS.price * (2 + ROWS.store)

    (scratch / "kept_types.py").write_text(AWKWARD_CODE)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(scratch)
        from kept_types import predict

        keys, features = list(AWKWARD_ROWS)[:3], list(AWKWARD_ROWS)[3:]
        slopes = dict(zip(AWKWARD_ROWS[keys][:2].itertuples(index=False, name=None), [2.0, 3.0], strict=True))
        options = {"features": features, "predict": predict, "code_paths": [scratch / "kept_types.py"]}
        sg.save_model(
            slopes, folder / "awkward", group_by=keys, input_example=AWKWARD_ROWS[features], **options
        )
    yield "awkward", predict(np.array([2.0, 3.0] * 2), AWKWARD_ROWS)

    class Shifted(Ridge):
        def predict(self, X):
            return super().predict(X) + 100

    shifted = fit_each(DATA, Shifted())
    sg.save_model(shifted, folder / "local_class", group_by="store")
    yield "local_class", predict_each(shifted, ROWS)

    network = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU(), torch.nn.Linear(3, 1))
    sg.save_model(network, folder / "torch", features=FEATURES)
    yield "torch", network(torch.tensor(ROWS[FEATURES].to_numpy(np.float32))).detach().numpy()[:, 0]

    with SparkSession.builder.master("local[1]").getOrCreate() as spark:
        stages = [
            feature.VectorAssembler(inputCols=FEATURES, outputCol="features"),
            regression.DecisionTreeRegressor(labelCol="sales", maxDepth=2),
        ]
        model = Pipeline(stages=stages).fit(spark.createDataFrame(DATA))
        expected = model.transform(spark.createDataFrame(ROWS)).toPandas().prediction
        sg.save_model(model, folder / "sparkml")
        sg.export_mleap(model, str(scratch / "bundle.zip"), data=spark.createDataFrame(DATA))
    sg.save_model(sg.load_mleap(str(scratch / "bundle.zip")), folder / "mleap")
    yield from (("sparkml", expected), ("mleap", expected))


def trim(pack):
    for unread in ("code/*.bz2", "report.html", "groups.csv", "conda.yaml", "python_env.yaml"):
        for path in pack.glob(unread):
            path.unlink()


def main():
    folder = Path(__file__).with_name(f"v{FORMAT}")
    folder.mkdir()  # fails if the version has its packs: they are never made again
    expected, recorded = {}, {}
    for name, models, options in fitted():
        sg.save_model(models, folder / name, group_by="store", **options)
        expected[name] = predict_each(models, ROWS, list(models[0].feature_names_in_))
        if name != "scoring_only":
            recorded[name] = arrays.record(models)
    (folder.parent / "recorded" / f"{folder.name}.json").write_text(json.dumps(recorded, indent=0) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        expected |= dict(others(folder, Path(scratch)))
    for pack in folder.iterdir():
        trim(pack)
    answers = {name: np.asarray(values).tolist() for name, values in expected.items()}
    (folder / "expected.json").write_text(
        json.dumps({"rows": ROWS.to_dict("list"), "predictions": answers}) + "\n"
    )


if __name__ == "__main__":
    main()
