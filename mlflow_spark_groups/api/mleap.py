"""`export_mleap` and `load_mleap`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.api import export_folder
from mlflow_spark_groups.api.model import GroupedModel, pack_of
from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.columns.names import as_names
from mlflow_spark_groups.compiled.program import NotCompilable, Trees
from mlflow_spark_groups.engines.spark import dataframes
from mlflow_spark_groups.errors import GroupsError, InputError, TrainingError, warn
from mlflow_spark_groups.evaluation import metrics
from mlflow_spark_groups.frameworks.entries import compile_model
from mlflow_spark_groups.mleap import archive, comparison, reader, writer
from mlflow_spark_groups.mleap.bundle import Bundle
from mlflow_spark_groups.mleap.comparison import Checked
from mlflow_spark_groups.storage.redaction import redact
from mlflow_spark_groups.storage.store import Store


def export_mleap(
    model: Any,
    uri: str | os.PathLike[str],
    *,
    data: Any,
    target: str | None = None,
    gate: str | None = None,
    features: Sequence[str] | None = None,
) -> dict[Any, Any]:
    """Write an MLeap bundle, and upload it only if it predicts what the model does and passes the gate.

    Otherwise this raises a ``GroupsError`` with the figures, and what is at ``uri`` stays as it is.

    Parameters
    ----------
    model
        A fitted Spark ML or scikit-learn model, a loaded bundle, one group of a pack (``pack[key]``), or a
        whole pack, of which every group must pass.
    uri : str or path
        A file whose name ends in ``.zip``, local or in any store that MLflow reaches. For a pack with key
        columns, a new or empty folder.
    data : pandas or Spark DataFrame
        Held-out rows, which are collected here.
    target : str, optional
        The column to measure against. The metrics go to the active run, also when the gate is missed.
    gate : str, optional
        A condition on those metrics, such as ``"r2 > 0.75"``.
    features : list of str, optional
        The columns of a scikit-learn model that was fitted on an array.

    Returns
    -------
    dict
        The metrics; for a pack with key columns, the name of each key's file.

    Examples
    --------
    >>> export_mleap(model, "s3://models/a.zip", data=test, target="y", gate="r2 > 0.75")  # doctest: +SKIP
    """
    if gate is not None:
        if target is None:
            raise InputError(f"The gate {gate!r} needs something to measure against. Pass target.")
        metrics.Gate.parse(gate, metrics.REGRESSION + metrics.CLASSIFICATION)
    dataframes.is_spark(data)
    features = as_names("features", features)
    if isinstance(model, GroupedModel):
        if pack_of(model).spec.has_predict:
            raise InputError("This pack has a predict function, which no bundle can hold. Export pack[key].")
        if pack_of(model).spec.freq:
            raise InputError("This pack holds forecasters, which no bundle can hold. Serve the pack itself.")
        export_folder.refuse_blends(model)
        if model.group_by:
            return _export_groups(model, export_folder.new_folder(uri), data, target, gate)
        model, features = model[()], model.features
    if not os.fspath(uri).endswith(".zip"):
        raise InputError(
            f"MLeap opens only files named *.zip, and uri is {redact(os.fspath(uri))!r}. Add '.zip'."
        )
    store, name = _split(uri)
    if frameworks.of(model).kind == "sparkml":
        from mlflow_spark_groups.frameworks.sparkml.export import check_spark_model

        checked = check_spark_model(model, data, target)
    else:
        wanted = features or frameworks.of(model).features(model) or []
        checked = _check_python_model(model, _collect(data, [*wanted, target]), features, target)
    scores = _measure_and_gate({"The model": checked}, gate)
    store.put(name, checked.data)
    return scores


def load_mleap(uri: str | os.PathLike[str]) -> Bundle:
    """Read an MLeap bundle in the JSON format. Scoring it needs no JVM, and loading it runs no code.

    Parameters
    ----------
    uri : str or path
        A ``.zip`` file or a bundle's folder, local or in any store that MLflow reaches.

    Returns
    -------
    Bundle
        Has ``predict(pdf)``, ``predict_proba(pdf)`` and ``columns``. ``log_model`` packs it.
    """
    try:
        return reader.read(lambda: _open(uri))
    except NotCompilable as error:
        raise InputError(
            f"Cannot load the bundle {redact(os.fspath(uri))}: {error}. Export it again as JSON, with "
            "export_mleap if you have the model, or score it with MLeap's JVM runtime."
        ) from error


def _open(uri: str | os.PathLike[str]) -> archive.Archive:
    if not os.fspath(uri).endswith(".zip") and not os.path.isfile(uri):
        folder = Store(uri)
        return archive.Archive(folder.list(), folder.get)
    store, name = _split(uri)
    if store.read(name, archive.MOST_BYTES, 1):
        raise NotCompilable(f"it is larger than the limit of {archive.MOST_BYTES:,} bytes")
    return archive.Archive.unzip(store.get(name))


def _split(uri: str | os.PathLike[str]) -> tuple[Store, str]:
    text = os.fspath(uri)
    if ":/" not in text:
        return Store(Path(text).parent), Path(text).name
    folder, _, name = text.rpartition("/")
    return Store(f"{folder}/"), unquote(name) if text.startswith(("file:", "spark-file:")) else name


def _check_python_model(
    model: Any, rows: pd.DataFrame, features: Sequence[str] | None, target: str | None
) -> Checked:
    """Write a loaded bundle, or any model that compiles, and compare it with the model's own methods."""
    framework = frameworks.of(model)
    if not (features := features or framework.features(model)):
        raise InputError(f"{type(model).__name__} does not know its columns' names. Pass features=[...].")
    comparison.require_columns(list(rows.columns), [*features, target])
    comparison.require_rows(rows)
    inputs = rows[list(features)]
    try:
        bundle = model
        if not isinstance(model, Bundle):
            bundle = Bundle(compile_model(model, features), dict.fromkeys(features, 0))
        data = writer.write(bundle)
        written = reader.read_zip(data)
    except NotCompilable as error:
        raise InputError(
            f"MLeap cannot express this {type(model).__name__} exactly: {error}. "
            "Change that step, or use log_model, which takes any model."
        ) from error
    expected = comparison.Answers(
        np.asarray(framework.predict(model, inputs, "predict", {})).reshape(len(rows)),
        framework.predict(model, inputs, "predict_proba", {}) if written.has_probabilities else None,
    )
    head = bundle.program.head
    is_single = np.dtype(np.float32) in (*inputs.dtypes, *(a.dtype for a in expected if a is not None))
    is_single |= not isinstance(head.terms, Trees) and head.terms.dtype == np.float32
    comparison.compare(comparison.answers(written, inputs), expected, bool(head.classes), is_single)
    return Checked(data, bool(head.classes), expected.predicted, comparison.column(rows, target))


def _collect(data: Any, wanted: Sequence[str | None]) -> pd.DataFrame:
    comparison.require_columns(list(data.columns), wanted)
    if not dataframes.is_spark(data):
        return data
    return data.select(
        [dataframes.value_column(data, n).alias(n) for n in dict.fromkeys(wanted) if n]
    ).toPandas()


def _measure_and_gate(bundles: Mapping[str, Checked], gate: str | None) -> dict[str, float]:
    """Log and give the metrics of all rows together, and hold each bundle to the gate."""
    import mlflow

    pairs = [(bundle.truth, bundle.predicted) for bundle in bundles.values() if bundle.truth is not None]
    if not pairs:
        return {}
    labelled = [~pd.isna(truth) for truth, _ in pairs]
    if unlabelled := sum(int((~mask).sum()) for mask in labelled):
        warn(f"{unlabelled:,} rows have no target, so the metrics leave them out.")
    truth, predicted = (np.concatenate(side)[np.concatenate(labelled)] for side in zip(*pairs, strict=True))
    classify = next(iter(bundles.values())).classify
    if len(truth) and isinstance(truth[0], str) != isinstance(predicted[0], str):
        raise InputError(
            f"The target holds values like {truth[0]!r}, and the model predicts {predicted[0]!r}. "
            "Name the column that the model predicts."
        )
    overall = {name: float(values[0]) for name, values in metrics.measure(truth, predicted, classify).items()}
    if mlflow.active_run():
        mlflow.log_metrics(overall)
    if gate is not None:
        condition = metrics.Gate.parse(gate, list(overall))
        scores = metrics.measure(truth, predicted, classify, [mask.sum() for mask in labelled])
        if len(missed := np.flatnonzero(~condition.passes(scores))):
            others = f" So did {len(missed) - 1:,} more." if len(missed) > 1 else ""
            raise TrainingError(
                f"{list(bundles)[missed[0]]} missed the gate {gate}: {condition.figures(scores, missed[0])}."
                f"{others} Nothing was uploaded. Improve the model, or loosen the gate."
            )
    return overall


def _export_groups(
    model: GroupedModel, store: Store, data: Any, target: str | None, gate: str | None
) -> dict[Any, str]:
    spec = pack_of(model).spec
    rows = _collect(data, [*names(spec.keys), *model.features, target])
    places: dict[Any, list[int]] = {}
    for row, key in enumerate(
        keyed.to_python([keyed.canonical(rows[column.name], column) for column in spec.keys])
    ):
        places.setdefault(key, []).append(row)
    given = list(model)
    if unchecked := [key for key in given if key not in places]:
        raise InputError(
            f"data has no rows for {len(unchecked):,} groups, such as {unchecked[0]!r}, so their bundles "
            "cannot be checked. Give rows for every group, or export pack[key] one at a time."
        )
    strays = len(rows) - sum(len(places[key]) for key in given)
    if strays or len(model.fallbacks):
        warn(
            f"A folder holds only groups' own models. Left out {len(model.fallbacks):,} fallback model(s), "
            f"and {strays:,} row(s) of data whose group has no model."
        )
    keys = [key if len(spec.keys) > 1 else (key,) for key in given]
    files = export_folder.file_names(keys, ".zip")
    with tempfile.TemporaryDirectory() as folder:
        bundles = {}
        for key, name in zip(given, files, strict=True):
            try:
                checked = _check_python_model(model[key], rows.iloc[places[key]], model.features, target)
            except GroupsError as error:
                raise type(error)(f"Group {key!r}: {error}") from error
            Path(folder, name).write_bytes(checked.data)
            bundles[f"Group {key!r}"] = checked._replace(data=b"")
        _measure_and_gate(bundles, gate)
        try:
            store.put_folder(Path(folder))
            store.put(export_folder.INDEX, export_folder.index_of(model, keys, files))
        except BaseException:
            store.discard(files)
            raise
    return dict(zip(given, files, strict=True))
