"""sktime's forecasters, which take a pandas Series whose index has a frequency."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlflow_spark_groups.columns.calendar import Grid
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.frameworks.forecaster.library import Library, Settings, first_season, quiet
from mlflow_spark_groups.frameworks.forecaster.series import Series

# In these, a period's regressors act on that period alone.
_REGRESSIONS = {"ARIMA", "AutoARIMA", "SARIMAX", "StatsModelsARIMA", "StatsForecastAutoARIMA", "Prophet"}
_PERIODS = {1: "M", 3: "Q", 12: "Y"}  # by their months
_LOGGERS = ("prophet", "prophet.models", "prophet.plot", "cmdstanpy")  # sktime wraps Prophet too


def _index(grid: Grid, first: int, count: int) -> pd.Index:
    """Periods from the position ``first`` on: as dates where pandas has their frequency, else as their positions."""
    (unit, length), start = grid.step, int(grid.step.after(grid.origin, np.array([first]))[0])
    if "M" in unit and length in _PERIODS:
        return pd.period_range(pd.Timestamp(start, unit="us"), periods=count, freq=_PERIODS[length])
    if unit in ("us", "D", "B"):
        moment = pd.Timestamp(start, unit="us").as_unit("ns")
        if (unit, length) == ("D", 7):
            week = pd.offsets.Week(weekday=(moment.weekday() - 1) % 7)  # which is named by its last day
            return pd.period_range(moment, periods=count, freq=week)
        return pd.date_range(moment, periods=count, freq=f"{length}D" if unit == "D" else str(grid.step))
    start = start if (unit, length) == ("", 1) else first
    return pd.RangeIndex(start, start + count)


def _frames(series: Series) -> tuple[pd.Index, np.ndarray, pd.DataFrame | None]:
    """The index from the first period to the last, each row's place in it, and the regressors."""
    places = series.positions - series.positions[0]
    index = _index(series.grid, int(series.positions[0]), int(places[-1]) + 1)
    regressors = pd.DataFrame(series.regressors, index[places]).reindex(index) if series.regressors else None
    return index, places, regressors


def _tag(model: Any, name: str) -> bool:
    return bool(model.get_tag(name, False, raise_error=False))


class Sktime(Library):
    name = "sktime"

    def check(self, model: Any, settings: Settings) -> None:
        if _tag(model, "requires-fh-in-fit") and not settings.horizon:
            raise InputError(
                f"{type(model).__name__} is fitted for one horizon. Pass that number of periods as test_size."
            )

    def fit(self, model: Any, series: Series, settings: Settings) -> Any:
        index, places, regressors = _frames(series)
        values, fitted = pd.Series(series.values, index[places], float).reindex(index), model.clone()
        unset = [
            n for n, value in fitted.get_params().items() if n.endswith("random_state") and value is None
        ]
        if unset:
            fitted.set_params(**dict.fromkeys(unset, settings.seed))
        steps = list(range(1, (settings.horizon or 0) + 1)) if _tag(model, "requires-fh-in-fit") else None
        with quiet(*_LOGGERS):
            return fitted.fit(values, regressors, steps)

    def forecast(self, model: Any, future: Series, coverage: float | None) -> Sequence[Any]:
        # A forecaster remembers its last horizon, and may hold a random generator that each call moves on.
        model = copy.deepcopy(model)
        steps, regressors = list(range(1, len(future.positions) + 1)), _frames(future)[2]
        with quiet(*_LOGGERS):
            points = model.predict(steps, regressors).to_numpy()
            if coverage is None:
                return [points]
            return [points, *model.predict_interval(steps, regressors, coverage).to_numpy().T]

    def takes_regressors(self, model: Any) -> bool:
        return _tag(model, "capability:exogenous")

    def takes_gaps(self, model: Any) -> bool:
        return _tag(model, "capability:missing_values")

    def has_intervals(self, model: Any) -> bool:
        return _tag(model, "capability:pred_int")

    def season(self, model: Any) -> int:
        return first_season(getattr(model, "sp", 1))

    def reach(self, model: Any, coverage: float | None) -> int | None:
        return len(model.fh) if _tag(model, "requires-fh-in-fit") else None

    def reads_earlier_regressors(self, model: Any) -> bool:
        return type(model).__name__ not in _REGRESSIONS


LIBRARY = Sktime()
