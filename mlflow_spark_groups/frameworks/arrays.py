"""Which scikit-learn estimators do the same with a bare array as with a frame of numbers."""

from __future__ import annotations

from typing import Any

# Their estimators turn a frame into an array first thing.
_PACKAGES = tuple(
    f"sklearn.{name}."
    for name in (
        *("linear_model", "svm", "neighbors", "tree", "ensemble", "neural_network", "naive_bayes"),
        *(
            "preprocessing._data",
            "preprocessing._polynomial",
            "decomposition",
            "discriminant_analysis",
            "kernel_ridge",
        ),
    )
)


def _is_pipeline(estimator: Any) -> bool:
    return type(estimator).__module__ == "sklearn.pipeline" and type(estimator).__name__ == "Pipeline"


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(isinstance(part, int | float) for part in value)
    return value is None or isinstance(value, int | float | str)


def ignores_names(estimator: Any) -> bool:
    from sklearn import get_config

    if _is_pipeline(estimator):
        return get_config()["transform_output"] == "default" and all(
            ignores_names(step) for _, step in estimator.steps
        )
    if not f"{type(estimator).__module__}.".startswith(_PACKAGES) or "_sklearn_output_config" in vars(
        estimator
    ):
        return False
    parameters = (value for name, value in vars(estimator).items() if name[0] != "_" and name[-1] != "_")
    return all(map(_is_plain, parameters))


def reader_of_names(estimator: Any) -> Any:
    """The step that holds ``feature_names_in_``."""
    return reader_of_names(estimator.steps[0][1]) if _is_pipeline(estimator) else estimator
