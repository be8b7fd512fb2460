"""``apply``: a table of what a function says of each group's model."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.engines.engine import Source
from mlflow_spark_groups.engines.spark import pack_copies, partitioning, shipping
from mlflow_spark_groups.errors import InputError, ScoringError
from mlflow_spark_groups.pack.index import key_names, keys_of
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring import model_loading

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

VALUE = "value"  # the column for a function that gives a scalar
_MODELS_PER_MESSAGE = 4096
Function = Callable[[Any], object]


def apply(pack: Pack, entries: np.ndarray, function: Function, spark: SparkSession | None) -> pd.DataFrame:
    """One row for each of these entries, in their order."""
    if not callable(function):
        raise InputError(
            f"function is {function!r}. Pass a function of one model, such as lambda m: m.coef_."
        )
    if spark is not None and not hasattr(spark, "createDataFrame"):
        raise InputError(f"spark is a {type(spark).__name__}. Pass a SparkSession, or leave it out.")
    model_loading.require_objects(pack)
    if spark is None:
        frames = list(_frames(pack, function, np.sort(entries)))
    else:
        frames = _on_spark(pack, entries, function, spark)
    # Columns are typed only now, so that the result does not depend on how the models were divided.
    return pd.concat(frames).loc[entries].infer_objects()


def _on_spark(pack: Pack, entries: np.ndarray, function: Function, spark: SparkSession) -> list[pd.DataFrame]:
    skipped = np.setdiff1d(np.arange(pack.block_starts[-1]), entries)  # far fewer to send than the others
    count = min(len(entries), 2 * partitioning.cores(spark))
    task = shipping.ship(partial(_task, pack_copies.for_executors(spark, pack), function, skipped, count))
    with shipping.plain_errors():
        rows = spark.range(count, numPartitions=count).mapInArrow(task, "frame binary").collect()
    return [pickle.loads(row.frame) for row in rows]


def _task(
    source: Source, function: Function, skipped: np.ndarray, count: int, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    pack = source.open()
    parts = np.array_split(np.delete(np.arange(pack.block_starts[-1]), skipped), count)
    for number in (number for batch in batches for number in batch["id"].to_pylist()):
        for frame in _frames(pack, function, parts[number]):
            yield pa.record_batch({"frame": pa.array([pickle.dumps(frame)], pa.binary())})


def _frames(pack: Pack, function: Function, entries: np.ndarray) -> Iterator[pd.DataFrame]:
    features = names(pack.spec.model_features)
    for start in range(0, len(entries), _MODELS_PER_MESSAGE):
        part, rows = entries[start : start + _MODELS_PER_MESSAGE], []
        for entry in part.tolist():
            model = model_loading.load(pack, entry)
            try:
                rows.append(_row(function(model), features))
            except Exception as error:
                raise ScoringError(
                    f"The function failed on the model of group {_group(pack, entry)}: "
                    f"{type(error).__name__}: {error}"
                ) from error
        yield pd.DataFrame(rows, index=part, dtype=object)


def _row(result: Any, features: list[str]) -> dict[object, object]:
    if isinstance(result, pd.Series) and not result.index.is_unique:
        raise ValueError(
            "it gave a Series whose labels repeat. Make them unique, since they name the columns."
        )
    if isinstance(result, Mapping | pd.Series):
        return dict(result.items())
    if not hasattr(result, "__array__") and not isinstance(result, list | tuple):
        return {VALUE: result}
    array = np.asarray(result, object if isinstance(result, list | tuple) else None)
    if not array.ndim:
        return {VALUE: array[()]}
    if isinstance(result, pd.DataFrame) or sum(length > 1 for length in array.shape) > 1:
        raise ValueError(
            f"it gave a table of shape {array.shape}, and a group has one row. Return a dict or a Series, "
            "such as pd.DataFrame(values).stack()."
        )
    return dict(zip(features if array.size == len(features) else range(array.size), array.flat, strict=True))


def _group(pack: Pack, entry: int) -> str:
    depth = len(pack.spec.keys)
    table = pack.groups(["entry", *key_names(depth)])
    return keyed.describe(pack.spec.keys, keys_of(table, depth), table["entry"].index(entry).as_py())
