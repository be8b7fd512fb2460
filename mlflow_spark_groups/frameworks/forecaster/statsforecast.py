"""statsforecast's models, which take a series as a bare array."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.frameworks.forecaster.library import Library, Settings, first_season
from mlflow_spark_groups.frameworks.forecaster.series import Series

# These and their subclasses have intervals of their own. The others need `prediction_intervals`, and so
# does seasonal exponential smoothing, whose formula raises for most horizons in release 2.1.
_WITH_INTERVALS = {
    "AutoARIMA", "ARIMA", "AutoETS", "AutoCES", "AutoTheta", "AutoTBATS", "GARCH", "UCM", "ConstantModel",
    "HistoricAverage", "Naive", "RandomWalkWithDrift", "SeasonalNaive", "ConformalSeasonalPool",
    "SimpleExponentialSmoothing", "SimpleExponentialSmoothingOptimized",
}  # fmt: skip


def _is(model: Any, names: set[str]) -> bool:
    return any(base.__name__ in names for base in type(model).__mro__)


def _inner(model: Any) -> Any:
    """MSTL leaves regressors and intervals to the model of its trend."""
    return getattr(model, "trend_forecaster", model)


class StatsForecast(Library):
    name = "statsforecast"

    def check(self, model: Any, settings: Settings) -> None:
        if _is(model, {"_StatsForecast"}):
            raise InputError(
                "estimator is a StatsForecast. Pass one of its models, or a dict of them as candidates."
            )
        if _is(_inner(model), {"SklearnModel"}) and not settings.features:
            raise InputError(f"{type(model).__name__} needs regressors. Name their columns in features.")

    def takes_regressors(self, model: Any) -> bool:
        return getattr(_inner(model), "uses_exog", False) or _is(_inner(model), {"AutoMFLES"})

    def fit(self, model: Any, series: Series, settings: Settings) -> Any:
        fitted, y, X = copy.deepcopy(model), series.values, series.matrix
        # Integers are left to the library, which fits them as float32.
        fitted.fit(y=y.copy() if X is None else y.astype(np.float64), X=X)
        return fitted

    def forecast(self, model: Any, future: Series, coverage: float | None) -> Sequence[Any]:
        if coverage is None:
            return [model.predict(h=len(future.positions), X=future.matrix)["mean"]]
        level = round(100 * coverage, 9)
        level = int(level) if level.is_integer() else level
        found = model.predict(h=len(future.positions), X=future.matrix, level=[level])
        return [found[name] for name in ("mean", f"lo-{level}", f"hi-{level}")]

    def has_intervals(self, model: Any) -> bool:
        return _is(_inner(model), _WITH_INTERVALS) or bool(
            getattr(_inner(model), "prediction_intervals", None)
        )

    def season(self, model: Any) -> int:
        return first_season(getattr(model, "season_length", 1))

    def reach(self, model: Any, coverage: float | None) -> int | None:
        conformal = getattr(_inner(model), "prediction_intervals", None)
        return conformal.h if coverage and conformal else None


LIBRARY = StatsForecast()
