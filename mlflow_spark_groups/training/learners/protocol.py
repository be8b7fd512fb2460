"""What the selection loop asks of a learner."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.evaluation.metrics import Predictions
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.masking import mask
from mlflow_spark_groups.pack.manifest import WIDENED
from mlflow_spark_groups.training.encoder import Encoder

NOTES = ("not_compiled", "params", "error")  # the columns of `Fitted.table` that go to the groups table


class Fit(NamedTuple):
    """One group's model, or the reason why it has none."""

    entry: entries.Entry = entries.Entry("pickle", None, (), b"")
    model: object = None  # None if it is to be decoded from the entry
    widened: Sequence[str] = ()
    params: Mapping[str, object] | None = None  # that a search chose
    error: str | None = None


class Fitted(NamedTuple):
    """The fits of a batch of groups, a row each: a shard's columns, then `NOTES`."""

    table: pa.Table
    models: np.ndarray

    @classmethod
    def of(cls, fits: Sequence[Fit]) -> Fitted:
        table = entries.to_table([fit.entry for fit in fits])
        columns = {
            WIDENED: [json.dumps(fit.widened) if fit.widened else None for fit in fits],
            "not_compiled": [fit.entry.not_compiled for fit in fits],
            "params": [
                (fit.params and json.dumps(mask(fit.params), default=_plain, sort_keys=True)) or None
                for fit in fits
            ],
            "error": [fit.error for fit in fits],
        }
        for name, values in columns.items():
            table = table.append_column(name, pa.array(values, pa.string()))
        return cls(table, np.fromiter((fit.model for fit in fits), object, len(fits)))

    @classmethod
    def gather(cls, pieces: Sequence[tuple[Fitted, np.ndarray]], count: int) -> Fitted:
        """Each piece's row ``i`` becomes group ``groups[i]``, or is left out for -1. Later pieces win."""
        groups, place = np.concatenate([groups for _, groups in pieces]), np.zeros(count, np.int64)
        np.maximum.at(place, groups[groups >= 0], np.flatnonzero(groups >= 0))
        table = pa.concat_tables(piece.table for piece, _ in pieces)
        table = table if np.array_equal(place, np.arange(len(table))) else table.take(place)
        return cls(table, np.concatenate([piece.models for piece, _ in pieces])[place])

    @property
    def errors(self) -> np.ndarray:
        """Text or None for each group, in a new array."""
        return np.array(self.table["error"].to_numpy(), object)


class Learner(Protocol):
    """Fits one candidate. ``rows`` is a `Rows`, or for Spark ML one group's `ClusterRows`."""

    encoder: Encoder

    def fit(self, rows: Any) -> Fitted: ...

    def predict(self, fitted: Fitted, rows: Any) -> Predictions | None:
        """None if the models predict nothing that can be measured."""


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else repr(value)
