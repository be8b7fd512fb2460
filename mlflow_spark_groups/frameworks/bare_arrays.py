"""Which scikit-learn estimators do the same with a bare array as with a frame of numbers.

Checking a frame costs them more than a small fit or prediction does.
"""

from __future__ import annotations

from typing import Any

# Their estimators turn a frame into an array first thing.
_PACKAGES = (
    "sklearn.decomposition.",
    "sklearn.discriminant_analysis.",
    "sklearn.ensemble.",
    "sklearn.kernel_ridge.",
    "sklearn.linear_model.",
    "sklearn.naive_bayes.",
    "sklearn.neighbors.",
    "sklearn.neural_network.",
    "sklearn.preprocessing._data.",
    "sklearn.preprocessing._polynomial.",
    "sklearn.svm.",
    "sklearn.tree.",
)


def _is_pipeline(estimator: Any) -> bool:
    return type(estimator).__module__ == "sklearn.pipeline" and type(estimator).__name__ == "Pipeline"


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(isinstance(part, int | float) for part in value)
    return value is None or isinstance(value, int | float | str)


def ignores_names(estimator: Any) -> bool:
    if _is_pipeline(estimator):
        from sklearn import get_config

        steps = (step for _, step in estimator.steps)
        return get_config()["transform_output"] == "default" and all(map(ignores_names, steps))
    is_known = f"{type(estimator).__module__}.".startswith(_PACKAGES)
    if not is_known or "_sklearn_output_config" in vars(estimator):
        return False
    if getattr(estimator, "_preprocessor", None) is not None:  # it finds categorical columns by name
        return False
    parameters = (value for name, value in vars(estimator).items() if name[0] != "_" and name[-1] != "_")
    return all(map(_is_plain, parameters))


def reader_of_names(estimator: Any) -> Any:
    """The step that holds ``feature_names_in_``."""
    return reader_of_names(estimator.steps[0][1]) if _is_pipeline(estimator) else estimator


def for_arrays(model: Any, features: list[str]) -> Any:
    """A shallow copy of a fitted model that takes these features as a bare array, or None if there is none."""
    # A classifier with one class needs its probabilities put right, which `Framework.predict` does.
    if not ignores_names(model) or len(getattr(model, "classes_", ())) == 1:
        return None
    names = getattr(model, "feature_names_in_", None)
    if names is None:
        return model
    return _without_names(model) if names.tolist() == features else None


def _without_names(model: Any) -> Any:
    duplicate = object.__new__(type(model))
    duplicate.__dict__ = {name: value for name, value in vars(model).items() if name != "feature_names_in_"}
    if _is_pipeline(model):
        duplicate.steps = [(model.steps[0][0], _without_names(model.steps[0][1])), *model.steps[1:]]
    return duplicate
