"""The restored columns of many groups' rows, from which each call to a model gets its input."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from mlflow_spark_groups.columns import conversion
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.columns.conversion import Array


class Values:
    """``columns`` and ``arrays`` are by name, with a spread array as its parts."""

    def __init__(
        self, columns: dict[str, Column], arrays: dict[str, Array], misfits: dict[str, np.ndarray]
    ) -> None:
        self.columns, self.arrays, self.misfits = columns, arrays, misfits
        self._frames: dict[tuple[str, ...], pd.DataFrame] = {}
        self._matrices: dict[tuple[str, ...], np.ndarray | None] = {}

    @classmethod
    def restore(cls, given: Mapping[str, Array], columns: Sequence[Column]) -> Values:
        described, arrays, misfits = {}, {}, {}
        for column in columns:
            values = conversion.restore(given[column.name], column)
            if column.spread:
                for part, elements in zip(column.parts, conversion.spread(values, column), strict=True):
                    described[part.name], arrays[part.name] = part, elements
                continue
            described[column.name], arrays[column.name] = column, values
            if (rows := conversion.misfits(values, column)) is not None:
                misfits[column.name] = rows
        return cls(described, arrays, misfits)

    def take(self, rows: np.ndarray) -> Values:
        arrays = {name: values.take(rows) for name, values in self.arrays.items()}
        return Values(self.columns, arrays, {name: flags[rows] for name, flags in self.misfits.items()})

    def widened(self, span: slice) -> list[str]:
        """The integer and boolean columns that these rows turn into floats."""
        return [
            name for name, rows in self.misfits.items() if self.columns[name].is_whole and rows[span].any()
        ]

    def narrowed(self, names: Collection[str], span: slice, widened: Collection[str]) -> dict[str, Array]:
        """Those of the named columns whose dtype in one call differs from the batch's."""
        return {
            name: conversion.narrow(
                self.arrays[name][span],
                self.columns[name],
                name not in widened and not self.misfits[name][span].any(),
            )
            for name in (*self.misfits, *widened)
            if name in names
        }

    def frame(self, names: Sequence[str], span: slice, widened: Collection[str] = ()) -> pd.DataFrame:
        """A frame for one call, which the model may change. ``widened`` columns are given as floats."""
        if (key := tuple(names)) not in self._frames:
            # The copy joins columns of one dtype into a block, which makes slicing quicker.
            self._frames[key] = pd.DataFrame(
                {name: self._series(name) for name in names}, index=self._index
            ).copy()
        rows = self._frames[key].iloc[span].copy()
        rows.index = pd.RangeIndex(len(rows))
        for name, values in self.narrowed(names, span, widened).items():
            rows[name] = values
        return rows

    @cached_property
    def _index(self) -> pd.RangeIndex:
        return pd.RangeIndex(len(next(iter(self.arrays.values()), ())))

    def _series(self, name: str) -> Array:
        values = conversion.to_cells(self.arrays[name], self.columns[name])
        return (
            pd.Series(values, dtype=object) if values.dtype == object else values
        )  # or pandas would infer another

    def matrix(self, names: Sequence[str]) -> np.ndarray | None:
        """(columns, rows) in the dtype that scikit-learn would make of a frame, if that is the same for all calls."""
        if (key := tuple(names)) not in self._matrices:
            self._matrices[key] = self._matrix(names)
        return self._matrices[key]

    def _matrix(self, names: Sequence[str]) -> np.ndarray | None:
        columns = [self.columns[name] for name in names]
        dtypes = [c.pandas_dtype if c.is_whole else self.arrays[c.name].dtype for c in columns]
        if not dtypes or not all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in dtypes):
            return None
        joined = np.result_type(*set(dtypes))
        if self.misfits.keys().isdisjoint(names):
            return np.array([self.arrays[name] for name in names], joined)
        return (
            np.array([conversion.to_floats(self.arrays[name]) for name in names])
            if joined.itemsize == 8
            else None
        )
