"""One series on its grid, as a library's adapter gets it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mlflow_spark_groups.columns import calendar
from mlflow_spark_groups.columns.calendar import MISSING, Grid, Step
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.errors import InputError

_REGULAR_JUMPS = 5  # so many of about one length are no chance gaps


class SeriesError(InputError):
    """A series' rows cannot be fitted, or a date cannot be forecast."""


class Series(NamedTuple):
    """Rising periods, each with a value (unless they are in the future) and its regressors."""

    time: Column
    grid: Grid
    positions: np.ndarray
    values: np.ndarray
    regressors: Mapping[str, np.ndarray]

    @classmethod
    def of(
        cls,
        time: Column,
        step: Step,
        ticks: np.ndarray,
        values: np.ndarray,
        regressors: Mapping[str, np.ndarray],
    ) -> Series:
        """From rows in order of time. Raises `SeriesError` unless each is a period of its own."""
        if (ticks == MISSING).any():
            raise SeriesError(f"A row has a null for {time.name!r}. Drop it, or fill it in.")
        if (repeated := ticks[1:][ticks[1:] == ticks[:-1]]).size:
            raise SeriesError(
                f"The series has several rows for {calendar.describe(repeated[0], time)}. Sum them into one, or add "
                "the column that tells them apart to group_by."
            )
        grid, positions = Grid.fit(ticks, step, time.zone)
        if (strays := ticks[positions == MISSING]).size:
            raise SeriesError(
                f"{calendar.describe(strays[0], time)} is off the series' grid, whose step is {step}. Round "
                f"{time.name!r} to its periods, or pass the right freq."
            )
        for name, column in {
            "The target": values,
            **{f"Regressor {n!r}": x for n, x in regressors.items()},
        }.items():
            if (unusable := ticks[~np.isfinite(column)]).size:
                raise SeriesError(
                    f"{name} is null or infinite for {calendar.describe(unusable[0], time)}. Fill it in."
                )
        return cls(time, grid, positions, values, regressors)

    @property
    def ticks(self) -> np.ndarray:
        return self.grid.ticks(self.positions)

    @property
    def matrix(self) -> np.ndarray | None:
        return np.column_stack(list(self.regressors.values())) if self.regressors else None

    def describe(self, position: int) -> str:
        return calendar.describe(self.grid.ticks(np.array([position]))[0], self.time)

    def require_no_gaps(self, model_name: str) -> None:
        positions = self.positions
        if positions[-1] - positions[0] >= len(positions):
            first = self.describe(positions[(np.diff(positions) > 1).argmax()] + 1)
            other = (
                "number the periods without jumps" if calendar.holds_integers(self.time) else "use Prophet"
            )
            raise SeriesError(
                f"The series has no value for {first}, and {model_name} cannot take gaps (the step is "
                f"{self.grid.step}). Add the missing periods, with 0 if nothing happened, or {other}."
            )

    def require_own_step(self) -> None:
        """A model that takes gaps would read months among days, and forecast a month's total for each day."""
        jumps = np.diff(self.positions)
        if len(jumps) >= _REGULAR_JUMPS and 1 < jumps.min() >= 0.8 * jumps.max():
            raise SeriesError(
                f"The series has a row only every {int(np.median(jumps))} steps, and the step is {self.grid.step}. "
                "Train such series in a pack of their own."
            )

    def seasonal_naive(self, positions: np.ndarray, season: int) -> np.ndarray:
        """For later periods, the last value at the same point of the season, or else the last value of all."""
        phases, firsts = np.unique(self.positions[::-1] % season, return_index=True)
        latest = np.full(season, self.values[-1], float)
        if self.positions[-1] - self.positions[0] + 1 >= season:
            latest[phases] = self.values[::-1][firsts]
        return latest[positions % season]

    def scale(self, season: int) -> float:
        """What MASE divides by: the mean absolute change over a season or, in a shorter series, from row to row."""
        values, earlier = self.values.astype(float), self.positions.searchsorted(self.positions - season)
        changes = (values - values[earlier])[self.positions[earlier] == self.positions - season]
        changes = changes if changes.size else np.diff(values)
        return float(np.abs(changes).mean()) if changes.size else np.nan
