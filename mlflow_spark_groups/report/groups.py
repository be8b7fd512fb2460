"""What the report asks of a groups table: who is a fallback, who is worst, and how a row reads."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.evaluation.metrics import LOWER_IS_BETTER
from mlflow_spark_groups.pack.records import METRIC

STATUSES = ("ok", "rejected", "failed")
LONGEST_TEXT = 300
DIGITS = 4
_PARTICULARS = r"\b(0x[0-9a-f]+|[0-9]+)\b"


class Groups:
    """A groups table, with the columns that every part of the report uses as NumPy arrays."""

    def __init__(self, table: pa.Table, keys: list[str]) -> None:
        self.table = table
        self.keys = keys
        self.metrics = [name.removeprefix(METRIC) for name in table.column_names if name.startswith(METRIC)]
        self.level = table["level"].to_numpy()
        self.is_group = self.level == len(keys)
        self.status = {name: flags(pc.equal(table["status"], name)) for name in STATUSES}
        # A group whose refit failed has an error, and is still ok. A rejected one's error is only its gate.
        self.failing = flags(pc.is_valid(table["error"])) & ~self.status["rejected"]
        self.rows = floats(table["rows"])
        self.headline = self.metrics[0] if self.metrics else ""
        self.score = floats(table[METRIC + self.headline]) if self.metrics else np.full(len(table), np.nan)
        self.lower_is_better = self.headline.endswith(LOWER_IS_BETTER)

    def worst(self, among: np.ndarray, count: int) -> np.ndarray:
        """Positions of the lowest-ranking rows of a mask, worst first. Rows without a score come last."""
        positions = np.flatnonzero(among)
        merit = -self.score[positions] if self.lower_is_better else self.score[positions]
        merit = np.where(np.isnan(merit), np.inf, merit)
        if len(positions) > count:
            near = merit <= np.partition(merit, count)[count]
            positions, merit = positions[near], merit[near]
        return positions[np.argsort(merit, kind="stable")[:count]]

    def telling(self, count: int) -> np.ndarray:
        """Positions of the rows most worth a look, best chosen first.

        The four kinds take turns, so that a flood of one kind hides no other, wherever the list is cut.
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

    def causes(self, count: int) -> list[tuple[str, np.ndarray]]:
        """The commonest errors, each with its rows. Messages that differ only in numbers have one cause."""
        positions = np.flatnonzero(self.failing)
        messages = clipped(self.table["error"].take(positions))
        kinds = pc.replace_substring_regex(messages, _PARTICULARS, "#").combine_chunks()
        codes = kinds.dictionary_encode().indices.to_numpy()
        commonest = np.argsort(-np.bincount(codes), kind="stable")[:count]
        members = [np.flatnonzero(codes == code) for code in commonest]
        return [(messages[rows[0]].as_py(), positions[rows]) for rows in members]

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


def flags(column: pa.ChunkedArray) -> np.ndarray:
    return pc.fill_null(column, False).to_numpy()


def floats(column: pa.ChunkedArray) -> np.ndarray:
    return pc.cast(column, pa.float64(), safe=False).to_numpy()


def clipped(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A column as text of bounded length."""
    text = pc.cast(column, pa.string())
    long = pc.greater(pc.utf8_length(text), LONGEST_TEXT)
    if not pc.any(long).as_py():
        return text
    start = pc.utf8_slice_codeunits(text, 0, LONGEST_TEXT)
    return pc.if_else(long, pc.binary_join_element_wise(start, "…", ""), text)


def rounded(values: np.ndarray) -> np.ndarray:
    """Keep a few significant digits, and every digit before the point."""
    with np.errstate(divide="ignore", invalid="ignore"):
        decimals = np.nan_to_num(DIGITS - 1 - np.floor(np.log10(np.abs(values))))
    scale = 10.0 ** np.clip(decimals, 0, 22)  # larger powers of ten are not exact
    return np.round(values * scale) / scale


def number(value: float) -> str:
    """A metric as a person reads it."""
    if np.isnan(value):
        return ""
    return f"{value:,.0f}" if 10**DIGITS <= abs(value) < 1e12 else f"{value:.{DIGITS}g}"
