"""What people write by hand."""

import pickle
from collections import defaultdict
from pathlib import Path

import joblib
import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from pyspark import TaskContext
from pyspark.sql import functions as F
from sklearn.base import clone

from benchmarks.harness import TASKS


def recipe_train(df, estimator, features, folder):
    """What blogs teach: ``applyInPandas``, and a compressed joblib file per group."""
    Path(folder).mkdir()

    def fit(rows):
        joblib.dump(
            clone(estimator).fit(rows[features], rows["y"]),
            f"{folder}/{rows['k'].iloc[0]}.joblib",
            compress=3,
        )
        return rows[["k"]].head(1)

    return df.repartition(TASKS, "k").groupBy("k").applyInPandas(fit, "k long").count()


def _groups(batches, keys, columns):
    """Each group of sorted Arrow batches as its key and a NumPy slice, also across batches."""
    last, parts = None, []
    for batch in batches:
        values = np.column_stack([batch[name].to_numpy(zero_copy_only=False) for name in columns])
        key_values = [batch[key].to_numpy(zero_copy_only=False) for key in keys]
        starts = np.flatnonzero(np.r_[True, np.any([own[1:] != own[:-1] for own in key_values], axis=0)])
        for start, end in zip(starts, [*starts[1:], len(values)], strict=True):
            key = tuple(own[start] for own in key_values)
            if parts and key != last:
                yield last, np.concatenate(parts)
                parts = []
            last = key
            parts.append(values[start:end])
    if parts:
        yield last, np.concatenate(parts)


def tuned_train(df, estimator, features, folder, keys=("k",), order_by=()):
    """What an expert writes: repartition, sort, ``mapInArrow``, NumPy slices, and one pickle file per task."""
    Path(folder).mkdir()

    def fit(batches):
        models = {}
        for key, values in _groups(batches, keys, [*features, "y"]):
            models[key] = pickle.dumps(clone(estimator).fit(values[:, :-1], values[:, -1]), protocol=5)
        Path(folder, str(TaskContext.get().partitionId())).write_bytes(pickle.dumps(models, protocol=5))
        yield pa.record_batch({"models": [len(models)]})

    rows = df.select(*keys, *features, "y", *order_by).repartition(TASKS, *keys)
    rows.sortWithinPartitions(*keys, *order_by).mapInArrow(fit, "models long").collect()
    return folder


def tuned_files(spark, models, folder):
    """The files that `tuned_train` would write for these models, whose key is ``k``."""
    Path(folder).mkdir()
    task_of = dict(spark.range(len(models)).select("id", F.pmod(F.hash("id"), F.lit(TASKS))).collect())
    files = defaultdict(dict)
    for key, model in models.items():
        files[task_of[key]][key,] = pickle.dumps(without_names(model), protocol=5)
    for task in range(TASKS):
        Path(folder, str(task)).write_bytes(pickle.dumps(files[task], protocol=5))
    return folder


def without_names(model):
    vars(model.steps[0][1] if hasattr(model, "steps") else model).pop("feature_names_in_")
    return model


def tuned_score(df, features, folder, keys=("k",)):
    """Each task loads its own file, and calls each model once. Sends back only what the checksum reads."""

    def score(batches):
        models = pickle.loads(Path(folder, str(TaskContext.get().partitionId())).read_bytes())
        firsts, predictions = [np.zeros(0)], [np.zeros(0)]
        for key, values in _groups(batches, keys, features):
            firsts.append(values[:, 0].astype(float))
            predictions.append(pickle.loads(models[key]).predict(values))
        yield pa.record_batch({"x0": np.concatenate(firsts), "prediction": np.concatenate(predictions)})

    rows = df.select(*keys, *features).repartition(TASKS, *keys).sortWithinPartitions(*keys)
    return rows.mapInArrow(score, "x0 double, prediction double")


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


def save_pyfunc(python_model, features, folder):
    inputs = Schema([ColSpec("long", "k"), *(ColSpec("double", name) for name in features)])
    signature = ModelSignature(inputs, Schema([ColSpec("double", "prediction")]))
    mlflow.pyfunc.save_model(
        folder, python_model=python_model, signature=signature, pip_requirements=["mlflow"]
    )
    return str(folder)


def with_spark_udf(df, uri, columns):
    return df.withColumn("prediction", mlflow.pyfunc.spark_udf(df.sparkSession, uri)(F.struct(*columns)))
