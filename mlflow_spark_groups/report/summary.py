"""Counts and labels from a groups table, for the report and for ``inspect``."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.evaluation.metrics import loss
from mlflow_spark_groups.evaluation.standing import GLOBAL, NAIVE, PARENT, POOLED
from mlflow_spark_groups.pack.groups_table import METRIC
from mlflow_spark_groups.report.causes import Cause, commonest_causes
from mlflow_spark_groups.report.text import clipped, encoded

STATUSES = ("ok", "rejected", "failed")
COMPARISONS = (POOLED, PARENT, GLOBAL, NAIVE)
TRAIN = "train_"  # before a metric that was measured on training rows


class Groups:
    """A groups table, with the columns that every part of the report uses as NumPy arrays."""

    def __init__(self, table: pa.Table, keys: list[str], select: str = "") -> None:
        self.table = table
        self.keys = keys
        self.metrics = [name.removeprefix(METRIC) for name in table.column_names if name.startswith(METRIC)]
        comparisons = {kind + name for kind in COMPARISONS for name in self.metrics}
        self.own_metrics = [name for name in self.metrics if name not in comparisons]
        self.level = table["level"].to_numpy()
        self.is_group = self.level == len(keys)
        self.status = {name: self.where("status", name) for name in STATUSES}
        self.is_kept = self.where("origin", "kept")
        # An ok group has an error if a candidate or its refit failed. A rejected one's is the gate that it missed.
        self.failing = pc.is_valid(table["error"]).to_numpy() & ~self.status["rejected"]
        # For drawing and weighing. A table may have ten million rows, so what need not be exact is float32.
        self.rows = pc.cast(table["rows"], pa.float32(), safe=False).to_numpy()
        self.headline = self.first_metric(self.is_group, select)
        self.score = self.metric(self.headline)

    def where(self, name: str, value: str) -> np.ndarray:
        return pc.equal(self.table[name], value).fill_null(False).to_numpy()

    def numbers(self, name: str) -> np.ndarray:
        """A column as floats, which are NaN if the table lacks it."""
        if name in self.table.column_names:
            return floats(self.table[name])
        return np.broadcast_to(np.nan, len(self.table))

    def metric(self, name: str) -> np.ndarray:
        return self.numbers(METRIC + name)

    def cell(self, name: str, row: int) -> float:
        return floats(self.table[name][row : row + 1])[0]

    def first_metric(self, among: np.ndarray, preferred: str = "") -> str:
        """The preferred metric, or else the first, that some of these rows have a value for."""
        names = (preferred, *self.own_metrics)
        return next((name for name in names if (among & ~np.isnan(self.metric(name))).any()), "")

    def against(self, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """The losses of the groups' own models and of one of the `COMPARISONS`, by the headline metric."""
        return losses(self.headline, self.score), losses(self.headline, self.metric(kind + self.headline))

    def summary(self, metrics: list[str], most_causes: int) -> dict[str, Any]:
        """Counts, each metric's range over the groups that have it, and the commonest errors."""
        ranges = {}
        for name in metrics:
            values = self.metric(name)
            if (values := values[self.is_group & np.isfinite(values)]).size:
                ranges[name] = {"min": values.min(), "median": np.median(values), "max": values.max()}
        failures = [
            {"groups": cause.groups, "error": cause.errors[0], "examples": self.labels(cause.examples[:3])}
            for cause in self.causes(most_causes)
        ]
        return {
            "groups": {name: int((rows & self.is_group).sum()) for name, rows in self.status.items()},
            "fallbacks": int((self.status["ok"] & ~self.is_group).sum()),
            "not_compiled": self.tally("not_compiled", self.status["ok"]),
            "metrics": ranges,
            "failures": failures,
        }

    def causes(self, count: int) -> list[Cause]:
        return commonest_causes(self.table, self.failing, count) if count else []

    def total(self, name: str) -> int:
        """The sum of a column over the groups, without the fallbacks."""
        return pc.sum(self.table[name].filter(self.is_group), min_count=0).as_py()

    def tally(self, name: str, among: np.ndarray) -> dict[str, int]:
        """How often each value of a column occurs in some rows, commonest first."""
        texts, codes = encoded(self.table[name], among)
        counts = np.bincount(codes)
        order = np.argsort(-counts, kind="stable")
        found = zip(texts.take(order).to_pylist(), counts[order].tolist(), strict=True)
        return {text: count for text, count in found if text is not None}

    def take(self, names: list[str], positions: np.ndarray) -> pa.Table:
        """Some columns of some distinct rows. Arrow's own ``take`` would first copy each chunked column whole."""
        wanted = np.zeros(len(self.table), bool)
        wanted[positions] = True
        return self.table.select(names).filter(wanted).take(np.argsort(np.argsort(positions)))

    def key_texts(self, positions: np.ndarray) -> list[pa.ChunkedArray]:
        """Each key column as text. A fallback has "(any)" where it matches every value."""
        keys = self.take(["level", *(f"key{i}" for i in range(len(self.keys)))], positions).columns[1:]
        return [pc.if_else(self.level[positions] > i, clipped(key), "(any)") for i, key in enumerate(keys)]

    def labels(self, positions: np.ndarray) -> list[str]:
        """The whole key of each row, on one line."""
        columns = [pc.fill_null(column, "(null)").to_pylist() for column in self.key_texts(positions)]
        return [" / ".join(parts) for parts in zip(*columns, strict=True)] or ["the model"] * len(positions)


def floats(column: pa.ChunkedArray) -> np.ndarray:
    return pc.cast(column, pa.float64(), safe=False).to_numpy()


def losses(metric: str, values: np.ndarray) -> np.ndarray:
    """A metric's values, turned so that higher is worse."""
    return loss(metric.removeprefix(TRAIN), values)


def better(metric: str) -> str:
    """Which values of a metric are good: "lower", "higher" or "closer to zero"."""
    negative, zero, positive = losses(metric, np.array([-1.0, 0, 1]))
    return "higher" if positive < zero else "lower" if negative < zero else "closer to zero"
