"""What people write by hand."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import joblib
import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from pyspark import TaskContext
from pyspark.sql import functions as F
from sklearn.base import clone

from benchmarks.harness import CORES, TASKS


def _groups(batches, keys, columns):
    """Each group of sorted Arrow batches as its key and a NumPy slice, also across batches."""
    last, parts = None, []
    for batch in batches:
        values = np.column_stack([batch[name].to_numpy(zero_copy_only=False) for name in columns])
        changes = [np.asarray(pc.not_equal(batch[key][1:], batch[key][:-1])) for key in keys]
        starts = np.flatnonzero(np.r_[True, np.any(changes, axis=0)])
        firsts = zip(*[batch[key].take(starts).to_pylist() for key in keys], strict=True)
        for key, start, end in zip(firsts, starts, [*starts[1:], len(values)], strict=True):
            if parts and key != last:
                yield last, np.concatenate(parts)
                parts = []
            last = key
            parts.append(values[start:end])
    if parts:
        yield last, np.concatenate(parts)


def tuned_train(df, estimator, features, folder, keys=("k",), order_by=(), target="y"):
    """What an expert writes: repartition, sort, ``mapInArrow``, NumPy slices, and one pickle file per task."""
    Path(folder).mkdir()
    columns, width = [*features, target] if target else features, len(features)

    def fit(batches):
        models = {}
        for key, values in _groups(batches, keys, columns):
            model = clone(estimator).fit(values[:, :width], values[:, width] if target else None)
            models[key] = pickle.dumps(model, protocol=5)
        Path(folder, str(TaskContext.get().partitionId())).write_bytes(pickle.dumps(models, protocol=5))
        yield pa.record_batch({"models": [len(models)]})

    rows = df.select(*keys, *columns, *order_by).repartition(TASKS, *keys)
    rows.sortWithinPartitions(*keys, *order_by).mapInArrow(fit, "models long").collect()
    return folder


def tuned_files(models, folder):
    """Store pairs of a key and a model as `tuned_train` does."""
    Path(folder).mkdir()
    pickles = {(key,): pickle.dumps(without_names(model), protocol=5) for key, model in models}
    Path(folder, "0").write_bytes(pickle.dumps(pickles, protocol=5))
    return folder


def without_names(model):
    vars(model.steps[0][1] if hasattr(model, "steps") else model).pop("feature_names_in_", None)
    return model


class TunedModels(dict):
    """The models of a folder by key. Each is unpickled once, when it is first used."""

    def __init__(self, folder):
        self.pickles = {}
        for path in Path(folder).iterdir():
            self.pickles |= pickle.loads(path.read_bytes())

    def __missing__(self, key):
        model = self[key] = pickle.loads(self.pickles.pop(key))
        return model


@lru_cache(maxsize=1)
def _cached_models(folder):
    """Outlives a task, as the product's cache does."""
    return TunedModels(folder)


def warm_workers(spark, folder):
    """Unpickle every model in every worker, since Spark gives a task to any of them."""

    def load(batches):
        models = _cached_models(folder)
        for key in list(models.pickles):
            models[key]
        gc.freeze()  # or each collection would walk them, in both sides' tasks
        yield from batches

    spark.range(TASKS, numPartitions=TASKS).mapInArrow(load, "id long").collect()


def tuned_score(df, features, folder, keys=("k",), method="predict"):
    """Calls each model once. Sends back only what the checksum reads."""

    def score(batches):
        models, firsts, predictions = _cached_models(folder), [np.zeros(0)], [np.zeros(0)]
        for key, values in _groups(batches, keys, features):
            firsts.append(values[:, 0].astype(float))
            outputs = getattr(models[key], method)(values)
            predictions.append(outputs if outputs.ndim == 1 else outputs[:, 0])
        yield pa.record_batch({"x0": np.concatenate(firsts), "prediction": np.concatenate(predictions)})

    rows = df.select(*keys, *features).repartition(TASKS, *keys).sortWithinPartitions(*keys)
    return rows.mapInArrow(score, "x0 double, prediction double")


def fit_each(df, estimator, features):
    """A loop over a pandas frame, on NumPy slices."""
    X, y = df[features].to_numpy(), df.y.to_numpy()
    return {key: clone(estimator).fit(X[rows], y[rows]) for key, rows in df.groupby("k").indices.items()}


def joblib_files(models, folder):
    """What blogs teach: a compressed file per group. zlib releases the GIL, so threads help."""
    Path(folder).mkdir()
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(lambda key: joblib.dump(models[key], f"{folder}/{key}.joblib", compress=3), models))
    return folder


class DictOfModels(mlflow.pyfunc.PythonModel):
    def __init__(self, models, features):
        self.models, self.features = models, features

    def predict(self, context, model_input, params=None):
        values = model_input[self.features].to_numpy()
        result = np.empty(len(model_input))
        for key, rows in model_input.groupby("k").indices.items():
            result[rows] = self.models[key].predict(values[rows])
        return pd.DataFrame({"prediction": result})


class Zeros(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return pd.DataFrame({"prediction": np.zeros(len(model_input))})


def save_pyfunc(python_model, features, folder, key="long"):
    inputs = Schema([ColSpec(key, "k"), *(ColSpec("double", name) for name in features)])
    signature = ModelSignature(inputs, Schema([ColSpec("double", "prediction")]))
    mlflow.pyfunc.save_model(
        folder, python_model=python_model, signature=signature, pip_requirements=["mlflow"]
    )
    return str(folder)


def with_spark_udf(df, uri, columns):
    return df.withColumn("prediction", mlflow.pyfunc.spark_udf(df.sparkSession, uri)(F.struct(*columns)))
