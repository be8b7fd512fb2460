"""Private names of scikit-learn."""

from typing import Any


def check_parameters(estimator: Any) -> None:
    """Raise the error that ``fit`` would for a bad parameter of this estimator, without fitting."""
    if hasattr(estimator, "_parameter_constraints") and type(estimator).__module__.startswith("sklearn."):
        estimator._validate_params()
