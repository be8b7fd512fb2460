"""Prophet, which takes a frame of local times."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlflow_spark_groups.columns import calendar
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.frameworks.forecaster.library import Library, Settings, quiet
from mlflow_spark_groups.frameworks.forecaster.series import Series

_LOGGERS = ("prophet", "prophet.models", "cmdstanpy")


def _frame(series: Series) -> pd.DataFrame:
    times = calendar.local(series.ticks, series.time.zone).view("M8[us]")
    return pd.DataFrame({"ds": pd.DatetimeIndex(times).as_unit("ns"), **series.regressors})


def _own_columns(model: Any) -> list[str]:
    """The columns that the model is set up to read."""
    conditions = [
        season["condition_name"] for season in model.seasonalities.values() if season["condition_name"]
    ]
    return [*model.extra_regressors, *conditions, *["cap"] * (model.growth == "logistic")]


def _with_regressors(model: Any, features: Sequence[str]) -> Any:
    copied, known = copy.deepcopy(model), _own_columns(model) + ["floor"] * (model.growth == "logistic")
    for name in features:
        if name not in known:
            copied.add_regressor(name)
    return copied


class Prophet(Library):
    name = "prophet"
    is_row_wise = True

    def check(self, model: Any, settings: Settings) -> None:
        if calendar.holds_integers(settings.time):
            raise InputError(
                f"Prophet needs dates, and {settings.time.name!r} holds integers. Cast it to dates."
            )
        if model.history is not None:
            raise InputError("This Prophet is already fitted, and cannot be fitted twice. Pass a new one.")
        if lacking := [name for name in _own_columns(model) if name not in settings.features]:
            raise InputError(f"Prophet is set up to read the column {lacking[0]!r}. Add it to features.")
        try:
            _with_regressors(model, settings.features)
        except ValueError as error:
            raise InputError(f"Prophet cannot take these features: {error} Rename the column.") from error

    def fit(self, model: Any, series: Series, settings: Settings) -> Any:
        fitted = _with_regressors(model, settings.features)
        # Stan leaves files for each fit until its process ends.
        with quiet(*_LOGGERS), tempfile.TemporaryDirectory() as folder:
            # The backend holds the path of Stan's program on the machine that made the estimator.
            fitted.stan_backend.model = type(fitted.stan_backend)().model
            sampling = {"show_progress": False} if fitted.mcmc_samples else {}
            fitted.fit(
                _frame(series).assign(y=series.values), output_dir=folder, seed=settings.seed, **sampling
            )
        # Prophet's own `model_to_json` leaves out the same.
        fitted.stan_backend, fitted.stan_fit, fitted.fit_kwargs = None, None, {}
        return fitted

    def forecast(self, model: Any, future: Series, coverage: float | None) -> Sequence[Any]:
        asked, frame = copy.copy(model), _frame(future)
        if coverage is None:
            asked.uncertainty_samples = 0
        else:
            asked.interval_width = coverage
        # It sorts by local time, which goes back when the clocks do.
        order = frame["ds"].to_numpy().argsort(kind="stable")
        with quiet(*_LOGGERS):
            found = asked.predict(frame.iloc[order])
        return (
            found[["yhat", "yhat_lower", "yhat_upper"] if coverage else ["yhat"]]
            .to_numpy()[np.argsort(order)]
            .T
        )

    def takes_regressors(self, model: Any) -> bool:
        return True

    def takes_gaps(self, model: Any) -> bool:
        return True

    def has_intervals(self, model: Any) -> bool:
        return bool(model.uncertainty_samples)


LIBRARY = Prophet()
