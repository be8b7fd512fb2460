"""Which of a group's rows are held out, in each fold."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

import numpy as np

from mlflow_spark_groups.columns.arrays import positions
from mlflow_spark_groups.columns.group_batches import shuffled

FEWEST_PER_SIDE = 2  # a fold leaves a group this many rows to train on, or holds none of them out
NEVER = -1  # the fold of a row that is never held out


@dataclass(frozen=True)
class Split:
    """The folds are consecutive windows at the end of a group's rows, or of a seeded shuffle of them."""

    test_size: float | int | None
    cv: int | None
    is_ordered: bool  # a fold then trains only on the rows before its window
    seed: int
    season: int = 1  # a window before the last must leave a forecaster this many rows

    @property
    def count(self) -> int:
        return self.cv or 1

    def held_sizes(self, sizes: np.ndarray) -> np.ndarray:
        """The rows in each window, as (folds, groups). A group that is too small loses its first windows."""
        from_end = np.arange(self.count, 0, -1)[:, None]
        if isinstance(self.test_size, Integral):
            window = np.full(len(sizes), self.test_size)
        elif self.test_size:
            window = np.ceil(np.round(sizes * self.test_size, 9)).astype(np.int64)
            window[(window < FEWEST_PER_SIDE) & (self.count == 1)] = 0
        elif self.is_ordered:
            window = np.maximum(sizes // (self.count + 1), 1)
        else:
            held = sizes // self.count + (from_end <= sizes % self.count)
            return held * (sizes - held[-1] >= FEWEST_PER_SIDE)
        left = sizes - window * (from_end if self.is_ordered else 1)
        fewest = np.maximum(FEWEST_PER_SIDE, self.season * (from_end > 1))
        return window * ((left >= fewest) & (window * from_end <= sizes))

    def fold_of_rows(self, sizes: np.ndarray) -> np.ndarray:
        """For groups end to end, the fold that holds each row out."""
        places, held = positions(sizes), self.held_sizes(sizes)
        lengths = np.vstack([sizes - held.sum(axis=0), held]).T.ravel()
        by_place = np.repeat(np.tile(np.arange(NEVER, self.count, dtype=np.int16), len(sizes)), lengths)
        if self.is_ordered:
            return by_place
        return by_place[np.repeat(np.cumsum(sizes) - 1, sizes) - shuffled(places, sizes, self.seed + 2**32)]

    def trains_on(self, fold_of_rows: np.ndarray, fold: int) -> np.ndarray:
        return fold_of_rows < fold if self.is_ordered else fold_of_rows != fold
