"""A pack as a pyfunc model, which is what ``spark_udf`` and model serving call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

from mlflow_spark_groups.columns.column import Column, names
from mlflow_spark_groups.columns.conversion import from_arrow, to_moments
from mlflow_spark_groups.columns.names import locate as locate_columns
from mlflow_spark_groups.compiled import kernels
from mlflow_spark_groups.engines.spark.dataframes import python_zone
from mlflow_spark_groups.engines.spark.threads import task_threads
from mlflow_spark_groups.errors import GroupsError, InputError, ScoringError
from mlflow_spark_groups.flavor.mlmodel import locate
from mlflow_spark_groups.internals import workers
from mlflow_spark_groups.internals.mlflow import Callers, callers, is_serving, take_over_input_checks
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring.results import outputs_of
from mlflow_spark_groups.scoring.routing import score
from mlflow_spark_groups.storage.environment import prepare_home


def load(path: str) -> PackAsPyfunc:
    """Cheap, because ``spark_udf`` may call it once per task: what was read stays in the process's cache."""
    if in_task := workers.task_context():
        prepare_home()
    store, checksum = locate(path)
    pack = Pack.open(store, checksum)
    if is_serving() and pack.manifest.counts["compiled"]:
        kernels.compiled()  # or some later request would wait for it
    loading = callers()
    take_over_input_checks(
        loading.signature, [column.name for column in pack.spec.inputs if column.holds_text]
    )
    # Each spark_udf has its own copy of the same pack, and they share what the process has read.
    return PackAsPyfunc(Pack(store, pack.manifest, checksum) if in_task else pack, loading)


class PackAsPyfunc:
    def __init__(self, pack: Pack, loading: Callers) -> None:
        self._pack, self._loading, self._on_spark = pack, loading, workers.in_spark_worker()
        self._names = pd.Index(names(outputs_of(pack.spec, pack.spec.method)))

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> Any:
        try:
            with task_threads():
                return self._predict(model_input, params or {})
        except GroupsError as error:
            if is_serving():  # the server hides the text of any other exception
                raise MlflowException.invalid_parameter_value(str(error)) from error
            raise

    def _predict(self, model_input: pd.DataFrame, params: Mapping[str, Any]) -> Any:
        spec = self._pack.spec
        if spec.whole_groups and self._on_spark:
            raise ScoringError(
                "This model needs all the rows of a group at once and in order, and spark_udf hands it batches. "
                "Use load_model(uri).transform(df)."
            )
        model_input = self._as_frame(model_input)
        scores = score(
            self._pack, model_input, spec.method, params.get("on_unknown"), params.get("on_error", "error")
        )
        if self._on_spark and (scores.levels < 0).any() and any(v.dtype.kind != "f" for v in scores.values):
            raise ScoringError(
                "Some rows have no model or were refused by it, and spark_udf would turn their missing labels into "
                "'None' or False. Use load_model(uri).transform(df) with on_unknown='null' or on_error='null', "
                "which gives true nulls."
            )
        arrays = scores.to_numpy()
        if scores.bounds and not self._loading.is_evaluating:  # MLflow's evaluator takes one column
            arrays |= scores.bound_columns()
        # MLflow's evaluator of classifiers fails on a DataFrame.
        if len(arrays) == 1 and (scores.outputs[0].width or (spec.classes and self._loading.is_evaluating)):
            return arrays.popitem()[1]
        if len(arrays) == 1:  # several times quicker than from a dict
            return pd.DataFrame(arrays.popitem()[1], model_input.index, self._names.view(), copy=False)
        columns = {name: list(values) if values.ndim > 1 else values for name, values in arrays.items()}
        return pd.DataFrame(columns, model_input.index)

    def _as_frame(self, given: Any) -> pd.DataFrame:
        """Undo what MLflow's interfaces do to names and to time."""
        spec = self._pack.spec
        if isinstance(given, Mapping) and all(map(np.isscalar, given.values())):
            given = [given]
        rows = pd.DataFrame(given) if isinstance(given, Mapping | list) else given
        if not isinstance(rows, pd.DataFrame):
            return rows
        if self._on_spark and workers.task_setting("spark.sql.caseSensitive").lower() != "true":
            wanted = names(spec.inputs)
            if not set(wanted) <= set(rows.columns):
                rows = rows.iloc[:, locate_columns(wanted, list(rows.columns), ignore_case=True)].set_axis(
                    wanted, axis=1
                )
        for column in spec.inputs:
            if column.type not in ("date", "timestamp", "instant") or column.name not in rows:
                continue
            times, is_key = rows[column.name], column in spec.keys
            if is_key and pd.api.types.infer_dtype(times) == "string":  # as JSON and CSV send them
                times = pd.Series(from_arrow(to_moments(times, column)), rows.index)
            elif column.type == "instant" and self._on_spark and pd.api.types.is_datetime64_dtype(times):
                zone = workers.task_setting("spark.sql.session.timeZone") or self._loading.zone or ""
                times = _in_session_zone(times, python_zone(zone), column, is_key)
            rows = rows.assign(**{column.name: times})
        return rows


def _in_session_zone(times: pd.Series, zone: str, column: Column, is_key: bool) -> pd.Series:
    """Restore the zone that Spark strips, unless the models want the very local time that it sends."""
    if times.isna().all() or (
        zone == column.zone and not is_key and isinstance(column.pandas_dtype, np.dtype)
    ):
        return times
    zoned = times.dt.tz_localize(zone or "UTC", ambiguous="NaT", nonexistent="NaT")
    if len(unclear := times[zoned.isna() | (not zone)].dropna()):
        raise InputError(
            f"Column {times.name!r} has {unclear.iloc[0]} without a time zone, so it could be more than one moment. "
            "Use load_model(uri).transform(df), which keeps the zone."
        )
    return zoned
