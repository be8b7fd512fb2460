"""Quicker ways to the very model that an estimator's own ``fit`` gives.

Each is one module here, with a function ``knows(estimator)`` and one of three classes:

- ``Fitter`` fits many groups at once (see `batch.Fitter`);
- ``Transformer`` does so for a step of a pipeline (see `batch.Transformer`);
- ``Learner`` fits one group (see `shortcut.ShortcutLearner`).

Results are compared with ``fit`` on a sample of every task's groups, and the quicker way is withdrawn from the
whole job at the first difference.
"""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from mlflow_spark_groups.training.learners.estimator import EstimatorLearner

_LAST = "array_fit"  # it knows the most estimators, and gains the least


@cache
def _modules() -> list[ModuleType]:
    names = sorted((found.name for found in pkgutil.iter_modules(__path__)), key=_LAST.__eq__)
    return [module for name in names if hasattr(module := import_module(f"{__name__}.{name}"), "knows")]


def find(role: str, estimator: object) -> Any:
    """The class named ``role`` in the first module that has one and knows the estimator, or None."""
    return next((getattr(m, role) for m in _modules() if hasattr(m, role) and m.knows(estimator)), None)


def learner_class(estimator: object) -> type[EstimatorLearner]:
    from mlflow_spark_groups.training.learners.fast.batch import BatchLearner

    return BatchLearner if find("Fitter", estimator) else find("Learner", estimator) or EstimatorLearner
