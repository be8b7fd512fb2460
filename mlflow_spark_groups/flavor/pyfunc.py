"""A pack as a pyfunc model, which is what ``spark_udf`` and model serving call."""

from __future__ import annotations

from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException

from mlflow_spark_groups.errors import GroupsError, InputError, ScoringError
from mlflow_spark_groups.flavor.mlmodel import locate, open_pack
from mlflow_spark_groups.internals import workers
from mlflow_spark_groups.internals.models import is_evaluating, is_serving, skip_input_check
from mlflow_spark_groups.pack.columns import names
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring.results import outputs_of
from mlflow_spark_groups.scoring.routing import score
from mlflow_spark_groups.storage.environment import prepare_home


def load(path: str) -> PackAsPyfunc:
    """Cheap, because ``spark_udf`` may call it once per task: what was read stays in the process's cache."""
    if workers.task_context() is None:
        return PackAsPyfunc(open_pack(path))
    prepare_home()
    skip_input_check()  # the pack checks its columns itself
    store, checksum = locate(path)
    pack = Pack.open(store, checksum)
    # Each spark_udf has its own copy of the same pack.
    return PackAsPyfunc(Pack(store, pack.manifest, checksum))


class PackAsPyfunc:
    def __init__(self, pack: Pack) -> None:
        self._pack, self._on_spark = pack, workers.in_spark_worker()
        self._names = pd.Index(names(outputs_of(pack.spec, pack.spec.method)))

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> Any:
        try:
            return self._predict(model_input, (params or {}).get("on_unknown"))
        except GroupsError as error:
            if is_serving():  # the server hides the text of any other exception
                raise MlflowException.invalid_parameter_value(str(error)) from error
            raise

    def _predict(self, model_input: pd.DataFrame, on_unknown: str | None) -> Any:
        spec = self._pack.spec
        if spec.whole_groups and self._on_spark:
            raise ScoringError(
                "This model needs all the rows of a group at once and in order, and spark_udf hands it batches. "
                "Use load_model(uri).transform(df)."
            )
        for column in spec.inputs:
            if column.type == "instant" and column.name in model_input:
                model_input = model_input.assign(**{column.name: self._with_zone(model_input[column.name])})
        scores = score(self._pack, model_input, spec.method, on_unknown)
        if self._on_spark and (scores.levels < 0).any() and any(v.dtype.kind != "f" for v in scores.values):
            raise ScoringError(
                "Some rows have no model, and spark_udf would turn their missing labels into 'None' or False. "
                "Use load_model(uri).transform(df, on_unknown='null'), which gives true nulls."
            )
        arrays = scores.to_numpy()
        # MLflow's evaluator of classifiers fails on a DataFrame.
        if len(arrays) == 1 and (scores.outputs[0].width or (spec.classes and is_evaluating())):
            return arrays.popitem()[1]
        if len(arrays) == 1:  # several times quicker than from a dict
            return pd.DataFrame(arrays.popitem()[1], model_input.index, self._names.view(), copy=False)
        columns = {name: list(own) if own.ndim > 1 else own for name, own in arrays.items()}
        return pd.DataFrame(columns, model_input.index)

    def _with_zone(self, times: pd.Series) -> pd.Series:
        """Restore the zone that Spark strips, or read the one that JSON spells out."""
        if pd.api.types.infer_dtype(times) == "string":
            stamps = [pd.Timestamp(text) for text in times]
            if all(stamp is pd.NaT or stamp.tz for stamp in stamps):
                return pd.Series(pd.to_datetime(stamps, utc=True), times.index)
        elif not pd.api.types.is_datetime64_dtype(times) or times.isna().all():
            return times
        elif zone := self._on_spark and workers.session_time_zone():
            zoned = times.dt.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
            if zoned.count() == times.count():
                return zoned
            times = times[zoned.isna()]
        raise InputError(
            f"Column {times.name!r} has {times.dropna().iloc[0]} without a time zone, so it could be more than one "
            "moment. Give it a zone; on Spark, use load_model(uri).transform(df), which keeps it."
        )
