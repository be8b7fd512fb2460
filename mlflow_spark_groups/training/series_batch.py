"""A batch of groups as time series."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.columns import calendar
from mlflow_spark_groups.columns.calendar import MISSING, Grid
from mlflow_spark_groups.frameworks.forecaster.library import library_of
from mlflow_spark_groups.frameworks.forecaster.series import Series, SeriesError
from mlflow_spark_groups.training.rows import Rows


def _floats(column: pa.ChunkedArray) -> np.ndarray:
    return column.cast(pa.float64(), safe=False).to_numpy()


class SeriesBatch:
    """The columns of some groups' ordered rows as arrays, from which each group's series is cut."""

    def __init__(self, rows: Rows) -> None:
        assert rows.job.forecasting
        self.step, self.season, settings, _ = rows.job.forecasting
        self.rows, self.time, target = rows, settings.time, rows.table[rows.job.spec.targets[0]]
        self.enough_rows = max(2 * self.season, 10)  # for most models to fit
        self.ticks = calendar.to_ticks(rows.table[self.time.name], self.time)
        self.regressors = {name: _floats(rows.table[name]) for name in settings.features}
        # A library fits integers and float32 in its own way, so they stay as they are.
        is_kept = pa.types.is_signed_integer(target.type) or target.type == pa.float32()
        self.values = target.to_numpy() if is_kept else _floats(target)

    def series(self, group: int, has_regressors: bool, after: Series | None = None) -> Series:
        """A group's rows, which may be joined on to an earlier part of its series."""
        span = self.rows.span(group)
        ticks, values = self.ticks[span], self.values[span]
        columns = {name: column[span] for name, column in self.regressors.items() if has_regressors}
        if after:
            ticks, values = np.append(after.ticks, ticks), np.append(after.values, values)
            columns = {name: np.append(after.regressors[name], column) for name, column in columns.items()}
        return Series.of(self.time, self.step, ticks, values, columns)

    def records(self) -> dict[str, pa.Array]:
        """The groups table's columns that describe a series, whether or not a model could be fitted to it."""
        starts, scales = self.rows.starts[:-1], np.full(len(self.rows), np.nan)
        for group in range(len(scales)):
            with suppress(SeriesError):
                scales[group] = self.series(group, has_regressors=False).scale(self.season)
        last = np.maximum.reduceat(self.ticks, starts)
        return {
            "last_period": pa.array(last, mask=last == MISSING),
            "scale": pa.array(scales),
            "volume": pa.array(np.add.reduceat(np.abs(self.values.astype(np.float64)), starts)),
        }

    def usable_means(self) -> Rows:
        """For fallbacks: the rows without what a few of their series may have spoilt.

        That is a period off the grid of the others and, if no candidate takes gaps, all but one unbroken run:
        the last that has two seasons and ten periods, or else the longest.
        """
        libraries = [(library_of(model), model) for model in self.rows.job.candidates.values()]
        takes_gaps = any(library and library.takes_gaps(model) for library, model in libraries)
        is_usable = np.zeros(len(self.ticks), bool)
        for span in map(self.rows.span, range(len(self.rows))):
            positions = Grid.fit(self.ticks[span], self.step, self.time.zone)[1]
            (kept,) = (positions != MISSING).nonzero()
            if not takes_gaps:
                runs = np.split(kept, np.flatnonzero(np.diff(positions[kept]) > 1) + 1)
                kept = max(reversed(runs), key=lambda run: min(len(run), self.enough_rows))
            is_usable[span][kept if len(kept) else slice(None)] = True
        return self.rows.where(is_usable)
