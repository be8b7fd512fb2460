"""The rows of many groups as one matrix, with arithmetic on each group's part of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mlflow_spark_groups.columns.arrays import positions
from mlflow_spark_groups.columns.conversion import to_floats
from mlflow_spark_groups.training.rows import Rows

MOST_VALUES = 1 << 20  # in a stack, since they are copied several times; a larger group gains nothing
_LARGEST = 1e100  # sums of squares stay finite
Layout = Literal["F", "C", "sparse"]


class Feature(NamedTuple):
    """A column of the frame that ``fit`` would get."""

    name: str
    dtype: Any
    labels: np.ndarray | None = None  # of text, sorted with null last; the matrix holds positions in them


@dataclass
class Stack:
    """Groups end to end, none of them empty. ``X`` is (features, rows), in float64 and finite."""

    X: np.ndarray
    y: np.ndarray
    sizes: np.ndarray
    features: Sequence[Feature] = ()  # empty where ``fit`` would get an array
    layout: Layout = "F"  # of that array

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def spans(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise([*self.starts.tolist(), len(self.y)])]

    @cached_property
    def dtype(self) -> np.dtype:
        """Of the array that scikit-learn makes of the columns."""
        if any(feature.labels is not None for feature in self.features):
            return np.dtype(object)
        return np.result_type(*{feature.dtype for feature in self.features} or [np.float64])

    @property
    def is_double(self) -> bool:
        """Whether scikit-learn computes on these columns as a dense array of float64."""
        return self.layout != "sparse" and (self.dtype == np.float64 or self.dtype.kind in "iu")

    @property
    def has_double_target(self) -> bool:
        return self.y.dtype == np.float64 or self.y.dtype.kind in "iu"

    def select(self, groups: np.ndarray) -> Stack:
        """These groups, which are in rising order."""
        if len(groups) == len(self):
            return self
        rows, sizes = self.rows_of(groups), self.sizes[groups]
        if isinstance(rows, slice):
            return replace(self, X=self.X[:, rows], y=self.y[rows], sizes=sizes)
        return self.take(rows, sizes)

    def rows_of(self, groups: np.ndarray) -> np.ndarray | slice:
        sizes = self.sizes[groups]
        if len(groups) and groups[-1] - groups[0] == len(groups) - 1:
            return slice(self.starts[groups[0]], self.starts[groups[-1]] + sizes[-1])
        return np.repeat(self.starts[groups], sizes) + positions(sizes)

    def take(self, rows: np.ndarray, sizes: np.ndarray) -> Stack:
        return replace(self, X=self.X.take(rows, axis=1), y=self.y[rows], sizes=sizes)

    def columns(self, places: Sequence[int]) -> Stack:
        features = [self.features[place] for place in places] if self.features else ()
        return replace(self, X=self.X[list(places)], features=features)

    def transformed(self, X: np.ndarray, layout: Layout = "F") -> Stack:
        return Stack(X, self.y, self.sizes, (), layout)

    def runs(self, groups: np.ndarray, width: int) -> Iterator[np.ndarray]:
        """These groups, a few at a time, for a matrix of this width. One that is too large is left out."""
        groups = groups[self.sizes[groups] * width <= MOST_VALUES]
        ends, start = np.cumsum(self.sizes[groups]) * width, 0
        while start < len(groups):
            stop = int(ends.searchsorted((ends[start - 1] if start else 0) + MOST_VALUES, "right"))
            yield groups[start:stop]
            start = stop

    def reduce(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        """From (..., rows) to (groups, ...)."""
        return function.reduceat(values, self.starts, axis=-1).T

    def sum(self, values: np.ndarray) -> np.ndarray:
        """To the last bit what NumPy gives for one group, since iterative solvers magnify any difference.

        ``reduceat`` adds the rest of a run to its first value, so each run is made to start with a zero.
        """
        rows, firsts = self._with_gaps
        padded = values.take(rows, axis=-1, mode="clip")
        padded[..., firsts] = 0
        sums = np.add.reduceat(padded, firsts, axis=-1, dtype=np.float64).T
        for group in np.flatnonzero(self.sizes >= np.getbufsize()):  # older NumPy sums a buffer at a time
            sums[group] = values[..., self.spans[group]].sum(axis=-1, dtype=np.float64)
        return sums

    @cached_property
    def _with_gaps(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows with one more before each group, and where those are."""
        gaps = np.repeat(np.arange(1, len(self) + 1), self.sizes + 1)
        return np.arange(len(gaps)) - gaps, self.starts + np.arange(len(self))

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From (groups, ...) to (..., rows), in a new array."""
        return np.repeat(values.T, self.sizes, axis=-1)

    def centred(self) -> tuple[Stack, np.ndarray, np.ndarray]:
        """The stack less each group's means, then the means of its features and of its target."""
        means, level = self.sum(self.X) / self.sizes[:, None], self.sum(self.y) / self.sizes
        X = self.spread(means)
        return replace(self, X=np.subtract(self.X, X, out=X), y=self.y - self.spread(level)), means, level

    def given(self, group: int) -> Any:
        """One group's rows as ``fit`` would get them."""
        X = self.X[:, self.spans[group]]
        if not self.features:
            return sparse.csr_matrix(X.T) if self.layout == "sparse" else X.T.copy(self.layout)
        return pd.DataFrame(
            {
                name: pd.Series(
                    values.astype(dtype) if labels is None else labels[values.astype(int)], dtype=dtype
                )
                for (name, dtype, labels), values in zip(self.features, X, strict=True)
            }
        )


def stacks_of(rows: Rows, names: Sequence[str]) -> Iterator[tuple[np.ndarray, Stack]]:
    """Some groups and their stack, in turn. Groups with missing or huge numbers are left out."""
    target = rows.values.arrays[rows.job.spec.targets[0]]
    if not isinstance(target, np.ndarray) and rows.truth.dtype != object:
        return  # scikit-learn turns nullable integers into floats
    if not rows.sizes.all() or rows.sizes.min() * len(names) > MOST_VALUES:
        return
    X, features = np.empty((len(names), len(rows.truth))), []
    for place, name in enumerate(names):
        if (found := _read(rows, name)) is None:
            return
        X[place] = found[1]
        features.append(found[0])
    stack, groups = Stack(X, rows.truth, rows.sizes, features), np.arange(len(rows))
    for values in (X, stack.y[None]) if stack.y.dtype.kind == "f" else (X,):
        if not float(values.min()) > -_LARGEST or not float(values.max()) < _LARGEST:  # NaN fails too
            is_usual = np.abs(values, dtype=np.float64).max(axis=0) < _LARGEST
            groups = groups[stack.reduce(np.logical_and, is_usual)[groups]]
    for run in stack.runs(groups, len(names)):
        yield run, stack.select(run)


def _read(rows: Rows, name: str) -> tuple[Feature, np.ndarray] | None:
    column, values = rows.values.columns[name], rows.values.arrays[name]
    dtype = column.pandas_dtype if column.is_whole else values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiub":
        return Feature(name, dtype), to_floats(values)
    if column.type not in ("string", "category"):
        return None
    codes, distinct = pd.factorize(values)
    labels = np.asarray(distinct, object)
    if pd.api.types.infer_dtype(labels) != "string":
        return None
    order = np.argsort(labels)
    labels = labels[order]
    if (codes < 0).any():
        null = values[int(codes.argmin())]
        if null is pd.NA:  # which scikit-learn refuses
            return None
        labels = np.append(labels, np.array([null], object))
    return Feature(name, dtype, labels), np.append(np.argsort(order), len(order))[codes]
