"""What the groups table adds to a model's own answer: the blend with its parents, and the interval."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns.arrays import one_chunk
from mlflow_spark_groups.pack.reader import Pack

Term = tuple[np.ndarray, np.ndarray]  # for each row an entry, or -1, and the weight of its answer


def _cells(pack: Pack, records: np.ndarray, columns: list[str]) -> pa.Table:
    return pack.cells(np.maximum(records, 0), columns)  # a row without a model gets some other's, unused


def terms(pack: Pack, entries: np.ndarray, records: np.ndarray) -> Iterator[Term]:
    """The sum that answers for pooled rows: their own models first, then one term for each step up."""
    cells = _cells(pack, records, ["own_weight", "parents", "parent_weights"])
    lengths = pc.list_value_length(cells["parents"]).fill_null(0).to_numpy() * (entries >= 0)
    yield np.where(lengths > 0, entries, -1), cells["own_weight"].fill_null(1).to_numpy()
    parents, weights = one_chunk(cells["parents"]), one_chunk(cells["parent_weights"])
    for step in range(lengths.max(initial=0)):
        is_there = lengths > step
        at = np.where(is_there, parents.offsets.to_numpy()[:-1] + step, 0)
        yield np.where(is_there, parents.values.to_numpy()[at], -1), weights.values.to_numpy()[at]


def bounds(pack: Pack, records: np.ndarray, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    half_width = _cells(pack, records, ["half_width"])["half_width"].to_numpy()
    return prediction - half_width, prediction + half_width
