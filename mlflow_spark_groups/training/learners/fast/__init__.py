"""Quicker ways to the very model that an estimator's own ``fit`` gives.

A fast learner is one module here, with a function ``knows(estimator)`` and a class ``Learner``. It is compared
with ``fit`` on a sample of every task's groups, and is withdrawn from the whole job at the first difference.
"""

from __future__ import annotations

import pkgutil
from importlib import import_module

from mlflow_spark_groups.training.learners.estimator import EstimatorLearner

_LAST = "array_fit"  # it knows the most estimators, and gains the least


def learner_class(estimator: object) -> type[EstimatorLearner]:
    names = sorted((found.name for found in pkgutil.iter_modules(__path__)), key=_LAST.__eq__)
    modules = (import_module(f"{__name__}.{name}") for name in names)
    return next((m.Learner for m in modules if hasattr(m, "knows") and m.knows(estimator)), EstimatorLearner)
