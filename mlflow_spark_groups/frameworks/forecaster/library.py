"""What each forecasting library's adapter provides."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.frameworks.forecaster.series import Series


class Settings(NamedTuple):
    """What a job asks of every fit."""

    time: Column
    features: Sequence[str]
    horizon: int | None  # of the backtest, if that is the same for all series
    seed: int


class Library:
    """``model`` is the user's unfitted estimator, or a fitted copy. Neither is ever changed."""

    name: str  # of the library's package, and of its adapter's file
    is_row_wise = False  # whether a forecast is made for any periods, without those before them

    def check(self, model: Any, settings: Settings) -> None:
        """Raise `InputError` if no series could be fitted with these settings."""

    def fit(self, model: Any, series: Series, settings: Settings) -> Any:
        """A fitted copy."""
        raise NotImplementedError

    def forecast(self, model: Any, future: Series, coverage: float | None) -> Sequence[Any]:
        """The forecasts for periods that follow the history, then with ``coverage`` their lower and upper bounds."""
        raise NotImplementedError

    def takes_regressors(self, model: Any) -> bool:
        return False

    def takes_gaps(self, model: Any) -> bool:
        return False

    def has_intervals(self, model: Any) -> bool:
        return False

    def season(self, model: Any) -> int:
        """The steps in the shortest season that the model was told of, or 1."""
        return 1

    def reach(self, model: Any, coverage: float | None) -> int | None:
        """The one horizon that the fitted model can be asked for, if it has fixed one."""
        return None

    def reads_earlier_regressors(self, model: Any) -> bool:
        """Whether a forecast may depend on the regressors of the periods between the history and it."""
        return False


@cache
def named(name: str) -> Library:
    return import_module(f"{__package__}.{name}").LIBRARY


def library_of(estimator: object) -> Library | None:
    """The adapter for an estimator that is a forecaster. It imports no library."""
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(estimator).__mro__}
    for package, name in bases:
        if package == "statsforecast" or (package, name) in (
            ("prophet", "Prophet"),
            ("sktime", "BaseForecaster"),
        ):
            return named(package)
    return None


def first_season(lengths: Any) -> int:
    """The shortest of the season lengths in a library's parameter, which may hold none, one or several."""
    found = np.ravel(lengths)
    return int(found[found > 1].min()) if found.dtype.kind in "iuf" and (found > 1).any() else 1


@contextmanager
def quiet(*names: str) -> Iterator[None]:
    """Silence these loggers, which would write a few lines for each series."""
    loggers, refuse = [logging.getLogger(name) for name in names], lambda record: False
    for logger in loggers:
        logger.addFilter(refuse)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(refuse)
