"""The user's estimators: checked and seeded before a job starts."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.frameworks.forecaster.library import library_of
from mlflow_spark_groups.internals import jvm
from mlflow_spark_groups.internals.estimators import check_parameters
from mlflow_spark_groups.scoring.calling import Calling
from mlflow_spark_groups.training.array_expansion import first_steps, picked_names


def is_function(estimator: Any) -> bool:
    return callable(estimator) and not hasattr(estimator, "fit")


def is_spark_ml(estimator: Any) -> bool:
    return any(base.__module__.startswith("pyspark.ml") for base in type(estimator).__mro__)


def parts(estimator: Any) -> list[Any]:
    """An estimator and those inside it, at any depth."""
    inside = estimator.get_params().values() if hasattr(estimator, "get_params") else ()
    return [estimator, *(part for part in inside if hasattr(part, "fit") and not isinstance(part, type))]


def fresh(estimator: Any) -> Any:
    """An unfitted copy."""
    try:
        return clone(estimator, safe=False)
    except RuntimeError:  # CatBoost copies a list or a dict among its parameters, which `clone` refuses
        if all(frameworks.of(part).kind != "catboost" for part in parts(estimator)):
            raise
        return copy.deepcopy(estimator)


def needs_target(estimator: Any) -> bool:
    if is_function(estimator) or is_spark_ml(estimator):
        return is_spark_ml(estimator)
    if isinstance(estimator, Pipeline):
        return any(needs_target(step) for _, step in estimator.steps if hasattr(step, "fit"))
    if hasattr(estimator, "__sklearn_tags__") and (
        is_classifier(estimator) or is_regressor(estimator) or get_tags(estimator).target_tags.required
    ):
        return True
    try:
        inspect.signature(estimator.fit).bind(None)
    except TypeError:
        return True
    return False


def category_reader(estimator: Any) -> Any:
    """The booster that gets the features as they are, if there is one and it takes text as categories."""
    if is_function(estimator):
        return None
    reader, *others = first_steps(estimator)
    return reader if not others and frameworks.of(reader).takes_categories(reader) else None


def expect_categories(candidates: Mapping[str | None, Any], features: Sequence[Column]) -> None:
    for reader in map(category_reader, candidates.values()):
        if reader is not None:
            frameworks.of(reader).expect_categories(reader, features)


def prepare(estimator: Any, seed: int, features: Sequence[str], weighted: bool) -> dict[str | None, Any]:
    given: dict[str | None, Any] = {None: estimator}
    if isinstance(estimator, Mapping):
        given = {str(name): candidate for name, candidate in estimator.items()}
    if not given:
        raise InputError("estimator is an empty dict. Give at least one candidate.")
    return {name: _prepare_one(candidate, seed, features, weighted) for name, candidate in given.items()}


def _prepare_one(estimator: Any, seed: int, features: Sequence[str], weighted: bool) -> Any:
    if isinstance(estimator, type):
        raise InputError(
            f"estimator is the class {estimator.__name__}. Pass an instance: {estimator.__name__}()."
        )
    if not hasattr(estimator, "fit") and (
        not callable(estimator) or frameworks.of(estimator).kind != "pickle"
    ):
        raise InputError(
            f"estimator is a {type(estimator).__name__}, which has no fit method. Pass a scikit-learn-compatible "
            "estimator, or a function from a group's rows to a model."
        )
    if is_function(estimator) or is_spark_ml(estimator) or library_of(estimator):
        return estimator
    try:
        seeded = fresh(estimator)
        for part in parts(seeded):
            frameworks.of(part).set_up(part, seed)
        parameters = seeded.get_params() if hasattr(seeded, "get_params") else {}
        unset = [
            name
            for name, value in parameters.items()
            if name.split("__")[-1] == "random_state" and value is None
        ]
        if unset:
            seeded.set_params(**dict.fromkeys(unset, seed))
        if "param_grid" not in parameters and "param_distributions" not in parameters:  # which may mend them
            for part in (seeded, *parameters.values()):
                check_parameters(part)
    except Exception as error:
        raise InputError(f"The estimator cannot be fitted as it is set up: {error}") from error
    for name in picked_names(seeded):
        if name not in features:
            raise InputError(
                f"The pipeline picks the column {name!r}, but the features are {list(features)}. Add it to them."
            )
    if weighted:
        weight_parameter(seeded)
    return seeded


def weight_parameter(estimator: Any) -> str:
    """The keyword through which ``fit`` takes sample weights."""
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        return f"{name}__{weight_parameter(last)}"
    if has_fit_parameter(estimator, "sample_weight"):
        return "sample_weight"
    for inner in ("estimator", "regressor"):  # searches and wrappers pass keywords on
        if getattr(estimator, inner, None) is not None:
            return weight_parameter(getattr(estimator, inner))
    raise InputError(
        f"{type(estimator).__name__} takes no sample weights. Leave out weight, or use another estimator."
    )


def classifies(estimator: Any) -> bool | None:
    """Whether the estimator is a classifier, if that is known before it is fitted."""
    if is_spark_ml(estimator):
        from mlflow_spark_groups.frameworks.sparkml.pipelines import members

        return any(part.hasParam("rawPredictionCol") for part in members(estimator))
    return is_classifier(estimator) if hasattr(estimator, "__sklearn_tags__") else None


def task_of(candidates: Mapping[str | None, Any], calling: Calling) -> bool | None:
    """Whether the candidates classify, if known. Refuses those that cannot be called as the user asks."""
    kinds = {classifies(candidate) for candidate in candidates.values()} - {None}
    if len(kinds) > 1:
        raise InputError("The candidates mix classifiers and regressors. Give candidates of one kind.")
    for candidate in candidates.values():
        if hasattr(candidate, "__sklearn_tags__"):
            calling.check(
                candidate, calling.method or calling.usual_method(candidate), bool(classifies(candidate))
            )
    return kinds.pop() if kinds else None


def check_spark_ml(
    candidates: Mapping[str | None, Any], df: object, targets: list[str], calling: Calling
) -> None:
    if not any(map(is_spark_ml, candidates.values())):
        return
    if isinstance(df, pd.DataFrame) or not jvm.is_classic(df):
        raise InputError("A Spark ML estimator needs a DataFrame of a classic Spark session. Pass one.")
    if not all(map(is_spark_ml, candidates.values())):
        raise InputError("The candidates mix Spark ML estimators and others. Give candidates of one kind.")
    if len(targets) != 1 or calling.functions:
        raise InputError("A Spark ML estimator takes one target and no predict function. Leave out the rest.")
