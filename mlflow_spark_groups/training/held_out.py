"""Predictions for held-out rows: joined across folds, and sampled for the driver."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.columns.arrays import positions
from mlflow_spark_groups.columns.group_batches import draw
from mlflow_spark_groups.errors import UnusableModelError
from mlflow_spark_groups.evaluation.metrics import Predictions
from mlflow_spark_groups.pack.traits import Dependence, Traits
from mlflow_spark_groups.training.job import Job

SAMPLE = pa.struct(dict.fromkeys(("values", "truth", "weights"), pa.list_(pa.float64())))
_BY_ROW = ("truth", "predicted", "weights", "probabilities", "scales", "naive")


def _take(parts: Sequence[Predictions], rows: np.ndarray, sizes: np.ndarray) -> Predictions:
    taken: dict[str, Any] = {
        field: np.concatenate([getattr(part, field) for part in parts])[rows]
        if all(getattr(part, field) is not None for part in parts)
        else None
        for field in _BY_ROW
    }
    return parts[0]._replace(sizes=sizes, **taken)


def join(folds: Sequence[tuple[np.ndarray, Predictions]], count: int) -> Predictions:
    """Each group's rows of all folds together. A fold comes with the numbers of its groups."""
    if len(folds) == 1:
        return folds[0][1]
    owners = np.concatenate([np.repeat(groups, part.sizes) for groups, part in folds])
    return _take(
        [part for _, part in folds], np.argsort(owners, kind="stable"), np.bincount(owners, minlength=count)
    )


def blank(like: Predictions, sizes: np.ndarray) -> Predictions:
    """Meaningless rows of the same types, which hold the place of failed groups."""
    return (
        _take([like], np.zeros(sizes.sum(), np.intp), sizes)
        if len(like.truth)
        else like._replace(sizes=0 * sizes)
    )


def where(predictions: Predictions, chosen: np.ndarray) -> Predictions:
    owners = np.repeat(np.arange(len(predictions.sizes)), predictions.sizes)
    return _take([predictions], chosen, np.bincount(owners[chosen], minlength=len(predictions.sizes)))


def _kept(predictions: Predictions, job: Job) -> Predictions:
    """At most `Job.kept_rows` of each group: the same rows, whichever model predicted them."""
    sizes = predictions.sizes
    if sizes.max() <= job.kept_rows:
        return predictions
    return where(predictions, draw(positions(sizes), job.kept_rows, sizes, job.options.seed))


def _by_group(values: np.ndarray, sizes: np.ndarray) -> pa.Array:
    width = int(np.prod(values.shape[1:]))
    return pa.ListArray.from_arrays(np.r_[0, np.cumsum(sizes)] * width, values.astype(np.float64).ravel())


def values(predictions: Predictions, job: Job) -> pa.Array:
    """For each group, a list of what is blended for its kept rows: predictions, or probabilities."""
    kept = _kept(predictions, job)
    return _by_group(kept.predicted if kept.probabilities is None else kept.probabilities, kept.sizes)


def sample(predictions: Predictions, job: Job) -> pa.Array:
    """For each group, the lists `values`, `truth` and `weights` of its kept rows. A label is a position."""
    kept = _kept(predictions, job)
    truth = pd.Index(job.classes, dtype=object).get_indexer(kept.truth) if kept.classify else kept.truth
    weights = np.ones(len(truth)) if kept.weights is None else kept.weights
    weights = weights * np.repeat(
        predictions.sizes / np.maximum(kept.sizes, 1), kept.sizes
    )  # for the rows left out
    lists = [values(kept, job), _by_group(truth, kept.sizes), _by_group(weights, kept.sizes)]
    return pa.StructArray.from_arrays(lists, fields=SAMPLE)


def check_blendable(predictions: Predictions, traits: Traits, job: Job) -> None:
    """What a fit function's models predict shows only once the first is fitted."""
    option = "pool" if job.options.pool else "interval"
    if predictions.classify and (job.options.interval or predictions.probabilities is None):
        raise UnusableModelError(
            "The models predict labels. An interval needs numbers, and pool needs numbers or probabilities. "
            f"Leave out {'interval' if job.options.interval else option}."
        )
    outputs = [(output.width or 1, output.type in ("double", "float")) for output in traits.outputs]
    if outputs not in ([], [(len(job.spec.targets), True)]) or (
        job.options.pool and traits.dependence >= Dependence.ROWS
    ):
        raise UnusableModelError(
            f"{option} needs models that give one floating-point number for each target, and for pool one that depends "
            f"on its row alone. Change what they predict, or leave out {option}."
        )
