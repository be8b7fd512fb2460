"""Counts, rankings and labels from a groups table, for the report and for ``inspect``."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.evaluation.metrics import LOWER_IS_BETTER
from mlflow_spark_groups.pack.groups_table import METRIC

STATUSES = ("ok", "rejected", "failed")
LONGEST_TEXT = 300
DIGITS = 4


class Groups:
    """A groups table, with the columns that every part of the report uses as NumPy arrays."""

    def __init__(self, table: pa.Table, keys: list[str]) -> None:
        self.table = table
        self.keys = keys
        self.metrics = [name.removeprefix(METRIC) for name in table.column_names if name.startswith(METRIC)]
        self.level = table["level"].to_numpy()
        self.is_group = self.level == len(keys)
        self.status = {name: pc.equal(table["status"], name).to_numpy() for name in STATUSES}
        # An ok group has an error if its refit failed. A rejected group's error is just the gate that it missed.
        self.failing = pc.is_valid(table["error"]).to_numpy() & ~self.status["rejected"]
        self.rows = floats(table["rows"])
        self.headline = self.metrics[0] if self.metrics else ""
        self.score = floats(table[METRIC + self.headline]) if self.metrics else np.full(len(table), np.nan)
        self.lower_is_better = self.headline.endswith(LOWER_IS_BETTER)

    def summary(self, metrics: list[str], most_causes: int) -> dict[str, Any]:
        """Counts, each metric's range over the groups that have it, and the commonest errors."""
        ranges = {}
        for name in metrics:
            values = floats(self.table[METRIC + name])
            if (values := values[self.is_group & np.isfinite(values)]).size:
                ranges[name] = {"min": values.min(), "median": np.median(values), "max": values.max()}
        return {
            "groups": {name: int((rows & self.is_group).sum()) for name, rows in self.status.items()},
            "fallbacks": int((self.status["ok"] & ~self.is_group).sum()),
            "not_compiled": self.tally("not_compiled", self.status["ok"]),
            "metrics": ranges,
            "failures": self._causes(most_causes),
        }

    def total(self, name: str) -> int:
        """The sum of a column over the groups, without the fallbacks."""
        return pc.sum(self.table[name].filter(self.is_group), min_count=0).as_py()

    def worst(self, among: np.ndarray, count: int) -> np.ndarray:
        """Positions of the lowest-ranking rows of a mask, worst first. Rows without a score come last."""
        positions = np.flatnonzero(among)
        merit = -self.score[positions] if self.lower_is_better else self.score[positions]
        merit = np.where(np.isnan(merit), np.inf, merit)
        if len(positions) > count:
            near = merit <= np.partition(merit, count)[count]
            positions, merit = positions[near], merit[near]
        return positions[np.argsort(merit, kind="stable")[:count]]

    def notable(self, count: int) -> np.ndarray:
        """Positions of failed groups, the worst rejected ones, the worst accepted ones and fallbacks.

        The four kinds alternate, so that each keeps its share wherever the list is cut.
        """
        fallbacks = np.flatnonzero(~self.is_group)
        troubled = self.status["failed"] | self.failing
        kinds = [
            np.flatnonzero(self.is_group & troubled)[:count],
            self.worst(self.is_group & ~troubled & self.status["rejected"], count),
            self.worst(self.is_group & ~troubled & self.status["ok"], count),
            fallbacks[np.argsort(self.level[fallbacks], kind="stable")][:count],
        ]
        turns = np.concatenate([np.arange(len(kind)) for kind in kinds])
        return np.concatenate(kinds)[np.argsort(turns, kind="stable")[:count]]

    def _causes(self, count: int) -> list[dict[str, Any]]:
        """The commonest errors, with example keys. Messages that differ only in numbers have one cause."""
        positions = np.flatnonzero(self.failing)
        messages = clipped(self.table["error"].take(positions))
        kinds = pc.replace_substring_regex(messages, r"\b(0x[0-9a-f]+|[0-9]+)\b", "#").combine_chunks()
        codes = kinds.dictionary_encode().indices.to_numpy()
        commonest = np.argsort(-np.bincount(codes), kind="stable")[:count]
        return [
            {
                "groups": len(rows),
                "error": messages[rows[0]].as_py(),
                "examples": self.labels(positions[rows[:3]]),
            }
            for rows in (np.flatnonzero(codes == code) for code in commonest)
        ]

    def tally(self, name: str, among: np.ndarray) -> dict[str, int]:
        """How often each value of a column occurs in some rows, commonest first."""
        counts = pc.value_counts(self.table[name].filter(among).drop_null()).sort("descending", by="counts")
        return dict(zip(counts.field("values").to_pylist(), counts.field("counts").to_pylist(), strict=True))

    def key_texts(self, positions: np.ndarray) -> list[pa.ChunkedArray]:
        """Each key column as text. A fallback has "(any)" where it matches every value."""
        return [
            pc.if_else(self.level[positions] > i, clipped(self.table[f"key{i}"].take(positions)), "(any)")
            for i in range(len(self.keys))
        ]

    def labels(self, positions: np.ndarray) -> list[str]:
        """The whole key of each row, on one line."""
        columns = [pc.fill_null(column, "(null)").to_pylist() for column in self.key_texts(positions)]
        return [" / ".join(parts) for parts in zip(*columns, strict=True)] or ["the model"] * len(positions)


def floats(column: pa.ChunkedArray) -> np.ndarray:
    return pc.cast(column, pa.float64(), safe=False).to_numpy()


def clipped(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A column as text of bounded length."""
    text = pc.cast(column, pa.string())
    long = pc.greater(pc.utf8_length(text), LONGEST_TEXT)
    return pc.if_else(long, pc.utf8_replace_slice(text, LONGEST_TEXT, 2**31, "…"), text)


def number(value: float) -> str:
    """A metric as a person reads it."""
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if 10**DIGITS <= abs(value) < 1e12 else f"{value:.{DIGITS}g}"
