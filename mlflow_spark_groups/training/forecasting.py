"""What a job of forecasters settles before any fit: that its options suit them, its step and its season."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mlflow_spark_groups import masking
from mlflow_spark_groups.columns import calendar
from mlflow_spark_groups.columns.calendar import Step
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.engines.engine import Engine
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.evaluation.intervals import fewest_residuals
from mlflow_spark_groups.frameworks.forecaster.library import Library, Settings, library_of

SAMPLED_SERIES, SAMPLED_PERIODS = 32, 500  # the step is inferred from the last periods of the longest series
_NUMBERS = ("int", "uint", "float", "double", "bool", "decimal")
_NOT_FOR_FORECASTERS = {
    "pool": "they are not blended. Pass fallback=True for new series",
    "weight": "they take no sample weights. Leave it out",
    "max_rows": "a sample of a series would have gaps. Filter the data to its recent periods",
    "scoring_only": "they have no compiled form. Leave it out",
    **dict.fromkeys(
        ("method", "predict", "preprocess", "postprocess", "whole_groups"),
        "they are asked by key and date. Leave it out, or pass a fit function as the estimator",
    ),
}


class Forecasting(NamedTuple):
    step: Step
    season: int  # of the naive forecast, and of MASE's scale
    settings: Settings
    longest_season: int  # of the candidates' own


def are_forecasters(estimator: object, freq: object = None) -> bool:
    """For the argument ``estimator``, which may be a dict of candidates."""
    candidates = list(estimator.values()) if isinstance(estimator, Mapping) else [estimator]
    kinds = {library_of(candidate) is not None for candidate in candidates}
    if len(kinds) > 1:
        raise InputError("The candidates mix forecasters and other estimators. Give candidates of one kind.")
    if freq is not None and kinds == {False}:
        raise InputError(
            f"freq is {freq!r}, but the estimator is no forecaster of statsforecast, Prophet or sktime. Leave it out."
        )
    return kinds == {True}


def describe(model: object) -> str:
    """With its simple parameters. statsforecast's own text is only a name, and Prophet's an address."""
    if hasattr(model, "get_params"):
        return masking.describe(model)
    shown = [
        f"{name}={value!r}"
        for name, parameter in inspect.signature(type(model)).parameters.items()
        if isinstance(value := getattr(model, name, None), int | float | str | tuple | list)
        and repr(value) != repr(parameter.default)
        and not masking.is_secret(name)
    ]
    return masking.mask(f"{type(model).__name__}({', '.join(shown)})")


def plan_forecasts(
    engine: Engine,
    arguments: Mapping[str, Any],
    roles: Mapping[str, list[str]],
    columns: Mapping[str, Column],
    candidates: Mapping[str | None, Any],
) -> Forecasting:
    for name, reason in _NOT_FOR_FORECASTERS.items():
        if arguments[name]:
            raise InputError(f"{name} is not for forecasters: {reason}.")
    time, features, test_size = _time_column(roles, columns), roles["features"], arguments["test_size"]
    for name in (*roles["target"], *features):
        if not columns[name].type.startswith(_NUMBERS):
            raise InputError(
                f"Column {name!r} holds {columns[name].form}, and forecasters take numbers. Encode it."
            )
    horizon = int(test_size) if isinstance(test_size, numbers.Integral) else None
    settings = Settings(time, features, horizon, arguments["seed"])
    models = [(library, model) for model in candidates.values() if (library := library_of(model))]
    for library, model in models:
        library.check(model, settings)
        if arguments["interval"] and not library.has_intervals(model):
            _require_residuals(model, arguments, horizon)
    if features and not any(library.takes_regressors(model) for library, model in models):
        raise InputError(
            f"{type(models[0][1]).__name__} takes no regressors, and would ignore {features}. Leave out features, or "
            "use a model that takes them, such as AutoARIMA or Prophet."
        )
    if arguments["freq"] is None:
        sample = engine.longest_series(
            [columns[key] for key in roles["group_by"]], time.name, SAMPLED_SERIES, SAMPLED_PERIODS
        )
        step = calendar.infer([calendar.to_ticks(times, time) for times in sample], time)
    else:
        step = Step.parse(arguments["freq"], time)
    longest = max(library.season(model) for library, model in models)
    return Forecasting(step, _season(models, step), settings, longest)


def _time_column(roles: Mapping[str, list[str]], columns: Mapping[str, Column]) -> Column:
    for role, what in (("order_by", "the time"), ("target", "the values")):
        if len(roles[role]) != 1:
            raise InputError(f"{role} is {roles[role]}. For a forecaster, name one column: that of {what}.")
    named = [name for role in ("group_by", "order_by", "target", "features") for name in roles[role]]
    if twice := [name for name in named if named.count(name) > 1]:
        raise InputError(f"Column {twice[0]!r} has two roles. For a forecaster, copy it under another name.")
    time = columns[roles["order_by"][0]]
    if time.type not in ("date", "timestamp", "instant") and not calendar.holds_integers(time):
        raise InputError(
            f"order_by column {time.name!r} holds {time.form}. For a forecaster, cast it to dates, timestamps or "
            "integers."
        )
    return time


def _require_residuals(model: Any, arguments: Mapping[str, Any], horizon: int | None) -> None:
    fewest, is_tested = fewest_residuals(arguments["interval"]), arguments["test_size"] or arguments["cv"]
    if not is_tested or (horizon and horizon * (arguments["cv"] or 1) < fewest):
        raise InputError(
            f"{type(model).__name__} has no intervals of its own, so interval={arguments['interval']} needs "
            f"{fewest} or more errors from a backtest. Pass test_size and cv whose product is at least that."
        )


def _season(models: Sequence[tuple[Library, Any]], step: Step) -> int:
    """One for all candidates, so that their MASE compares: theirs if they agree, else the calendar's."""
    told = {library.season(model) for library, model in models} - {1}
    return told.pop() if len(told) == 1 else step.season
