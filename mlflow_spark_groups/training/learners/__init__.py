"""Quicker ways to the very model that an estimator's own ``fit`` gives.

Each knows a few exact classes and parameters, is compared with ``fit`` on a sample of every task's groups,
and is withdrawn from the whole job at the first difference. Without this package, `fitting` would use ``Fitter``.
"""

from __future__ import annotations

from typing import Any

from mlflow_spark_groups.pack.builder import Part
from mlflow_spark_groups.pack.code.pickling import forbidding_switch
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners import array_fit, forests, linear
from mlflow_spark_groups.training.learners.estimator import FAST_FIT, Fitter
from mlflow_spark_groups.training.learners.shortcut import CheckedFitter

_NUMBERS = ("int", "uint", "float", "double", "bool", "decimal")


def fitter(estimator: Any, job: Job, part: Part) -> Fitter:
    spec = job.spec
    is_numeric = all(column.type.startswith(_NUMBERS) and not column.dtype for column in spec.model_features)
    plain = Fitter(estimator, job, part)
    if not is_numeric or job.weight or len(spec.targets) != 1 or (plain.name, FAST_FIT) in job.withdrawn:
        return plain
    if linear.knows(estimator) and not forbidding_switch():  # its check unpickles what it wrote
        return linear.LinearFitter(estimator, job, part)
    for module in (forests, array_fit):
        if module.knows(estimator):
            return CheckedFitter(estimator, job, part, module.Shortcut)
    return plain
