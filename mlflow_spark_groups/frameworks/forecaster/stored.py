"""A fitted forecaster as a pack holds it, and how it is asked by date.

Some models' answers for a step depend on the horizon that they are asked for, and some draw random numbers. So a
step is always answered by the same seeded call: for one season, or for 2, 4, 8... seasons if it lies beyond.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlflow_spark_groups.columns import calendar
from mlflow_spark_groups.columns.calendar import MISSING, Grid, Step
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.frameworks.forecaster.library import Library, named
from mlflow_spark_groups.frameworks.forecaster.series import Series, SeriesError

# A date may lie this many times the history's length ahead, and always ten years, or this many steps if that is less.
HISTORIES_AHEAD, STEPS_AHEAD = 5, 2000
_FIRST_HORIZON = 16  # of a model without a season
_NO_VALUES = np.zeros(0)
_lock = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Prophet and others draw from NumPy's global generator, which is left as it was found."""
    with _lock:
        state = np.random.get_state()
        np.random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(state)


@dataclass
class Forecaster:
    library: Library
    model: Any
    history: Series
    seed: int
    backtest: np.ndarray  # the forecasts that were made for the last rows of the history
    half_widths: np.ndarray | None  # of the intervals, by step, where the library has none

    def to_dict(self) -> dict[str, Any]:
        """Plain data beside the model, so that a pack names no class of this package."""
        time, (step, origin, zone), positions, values, regressors = self.history
        return {
            "library": self.library.name,
            "model": self.model,
            "time": (time.name, time.type, time.zone),
            "grid": (*step, origin, zone),
            "history": (positions, values, regressors),
            "seed": self.seed,
            "backtest": self.backtest,
            "half_widths": self.half_widths,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Forecaster:
        (name, kind, zone), (unit, length, *start) = stored["time"], stored["grid"]
        history = Series(Column(name, kind, zone=zone), Grid(Step(unit, length), *start), *stored["history"])
        rest = (stored[part] for part in ("seed", "backtest", "half_widths"))
        return cls(named(stored["library"]), stored["model"], history, *rest)

    @property
    def last(self) -> int:
        """The position of the history's last period."""
        return int(self.history.positions[-1])

    @property
    def farthest(self) -> int:
        span = self.last - int(self.history.positions[0]) + 1
        always = int(min(self.history.grid.step.in_a_decade, STEPS_AHEAD))
        return self.library.reach(self.model, None) or max(HISTORIES_AHEAD * span, always)

    def own(self, regressors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Those that the model was fitted with. A candidate that takes none ignores the pack's."""
        return {name: regressors[name] for name in self.history.regressors}

    def periods_after(self, tick: int, count: int) -> np.ndarray:
        """The ticks of the next periods that lie beyond the history too, which for a fallback may be longer."""
        grid = self.history.grid
        tick = max(tick, int(grid.ticks(np.array([self.last]))[0]))
        ticks = grid.ticks(grid.nearest(np.array([tick])) + np.arange(count + 1))
        return ticks[ticks > tick][:count]

    def steps(self, ticks: np.ndarray) -> np.ndarray:
        """How far each time lies after the history: 0 or less inside it, and `MISSING` off the grid."""
        positions = self.history.grid.positions(ticks)
        return np.where(positions == MISSING, MISSING, positions - self.last)

    def refusals(
        self, ticks: np.ndarray, steps: np.ndarray, regressors: Mapping[str, np.ndarray]
    ) -> tuple[np.ndarray, str]:
        """The rows that cannot be forecast, and the reason for the first."""
        regressors = self.own(regressors)
        refused = (steps == MISSING) | (steps > self.farthest)
        for column in regressors.values():
            refused |= ~np.isfinite(column) & (steps > 0)
        if not refused.any():
            return refused, ""
        row, history = int(refused.argmax()), self.history
        date = f"{history.time.name} {calendar.describe(ticks[row], history.time)}"
        if steps[row] == MISSING:
            upcoming = " and ".join(history.describe(self.last + step) for step in (1, 2))
            return refused, f"{date} is not one of its periods, of which the next are {upcoming}."
        if steps[row] > self.farthest:
            return refused, (
                f"{date} is {steps[row]:,} steps after its last period, {history.describe(self.last)}, and it "
                f"forecasts at most {self.farthest:,}."
            )
        name = next(name for name, column in regressors.items() if not np.isfinite(column[row]))
        return refused, f"regressor {name!r} has no value for {date}."

    def predict(
        self, steps: np.ndarray, regressors: Mapping[str, np.ndarray], coverage: float | None = None
    ) -> np.ndarray:
        """A row of forecasts for these steps, which are 1 or more, then with ``coverage`` rows of their bounds."""
        points = self._by_scenario(steps, regressors := self.own(regressors), None)
        if not np.isfinite(points).all():
            period = self.history.describe(self.last + steps[np.isfinite(points[0]).argmin()])
            raise SeriesError(
                f"{type(self.model).__name__} gives no number for {period}, from a history of "
                f"{len(self.history.values):,} rows. Give it a longer series, or add a simpler candidate."
            )
        if coverage is None:
            return points
        bounds = np.full((2, len(steps)), np.nan)
        if self.half_widths is not None:
            known = steps <= len(self.half_widths)
            bounds[:, known] = points[:, known] + np.outer([-1, 1], self.half_widths[steps[known] - 1])
        elif (known := steps <= (self.library.reach(self.model, coverage) or self.farthest)).any():
            bounds[:, known] = self._by_scenario(steps[known], _take(regressors, known), coverage)[1:]
        return np.vstack([points, bounds])

    def _by_scenario(
        self, steps: np.ndarray, regressors: Mapping[str, np.ndarray], coverage: float | None
    ) -> np.ndarray:
        """A period that comes with several values of the regressors takes a call for each."""
        if not regressors:
            return self._by_horizon(steps, regressors, coverage)
        rows, inverse = np.unique(np.column_stack([steps, *regressors.values()]), axis=0, return_inverse=True)
        steps, regressors = rows[:, 0].astype(np.int64), dict(zip(regressors, rows.T[1:], strict=True))
        if (
            self.library.reads_earlier_regressors(self.model)
            and (odd := np.flatnonzero(steps != np.arange(1, len(steps) + 1))).size
        ):
            period = self.history.describe(self.last + min(steps[odd[0]], odd[0] + 1))
            raise SeriesError(
                f"{type(self.model).__name__} reads the regressors of earlier periods, so it needs one row for each "
                f"period since its history, and has none or several for {period}. Use forecast(future=...)."
            )
        turns, found = (
            np.arange(len(steps)) - steps.searchsorted(steps),
            np.empty((3 if coverage else 1, len(steps))),
        )
        for turn in range(turns.max() + 1):
            mine = turns == turn
            found[:, mine] = self._by_horizon(steps[mine], _take(regressors, mine), coverage)
        return found[:, inverse.ravel()]

    def _by_horizon(
        self, steps: np.ndarray, regressors: Mapping[str, np.ndarray], coverage: float | None
    ) -> np.ndarray:
        if self.library.is_row_wise and coverage is None:
            distinct, firsts, inverse = np.unique(steps, return_index=True, return_inverse=True)
            return self._ask(distinct, _take(regressors, firsts), None)[:, inverse]
        season = self.library.season(self.model)
        horizon = self.library.reach(self.model, coverage) or (season if season > 1 else _FIRST_HORIZON)
        found, done, last = np.empty((3 if coverage else 1, len(steps))), 0, steps.max()
        while done < last:
            if (mine := (steps > done) & (steps <= horizon)).any():
                found[:, mine] = self._path(horizon, steps, regressors, coverage, steps[mine] - 1)
            done, horizon = horizon, 2 * horizon
        return found

    def _path(
        self,
        horizon: int,
        steps: np.ndarray,
        regressors: Mapping[str, np.ndarray],
        coverage: float | None,
        wanted: np.ndarray,
    ) -> np.ndarray:
        """The places ``wanted`` of one forecast for every step up to ``horizon``.

        Regressors that nobody gave are made up, in two ways, to be sure that they make no difference.
        """
        given, answers = steps <= horizon, []
        for filler in (np.min, np.max) if regressors and given.sum() < horizon else (np.min,):
            filled = {
                name: np.full(horizon, filler(self.history.regressors[name]), float) for name in regressors
            }
            for name, column in filled.items():
                column[steps[given] - 1] = regressors[name][given]
            answers.append(self._ask(np.arange(1, horizon + 1), filled, coverage)[:, wanted])
        if len(answers) > 1 and not np.allclose(answers[0], answers[1], rtol=1e-9, atol=0, equal_nan=True):
            raise SeriesError(
                f"{type(self.model).__name__} reads the regressors of other periods, so it needs a row for each period "
                f"up to {self.history.describe(self.last + horizon)}. Use forecast({horizon}, future=...)."
            )
        return answers[0]

    def _ask(
        self, steps: np.ndarray, regressors: Mapping[str, np.ndarray], coverage: float | None
    ) -> np.ndarray:
        future = Series(self.history.time, self.history.grid, self.last + steps, _NO_VALUES, regressors)
        with seeded(self.seed):
            return np.array(self.library.forecast(self.model, future, coverage), float).reshape(
                -1, len(steps)
            )


def _take(columns: Mapping[str, np.ndarray], rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: column[rows] for name, column in columns.items()}
