"""Learners: each fits one candidate on a batch of groups, and predicts with the results."""

from __future__ import annotations

from typing import Any

from mlflow_spark_groups.frameworks.forecaster.library import library_of
from mlflow_spark_groups.training import estimators
from mlflow_spark_groups.training.encoder import Encoder
from mlflow_spark_groups.training.fitting import stops_early
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners import fast
from mlflow_spark_groups.training.learners.estimator import EstimatorLearner
from mlflow_spark_groups.training.learners.forecaster import ForecasterLearner
from mlflow_spark_groups.training.learners.function import FunctionLearner
from mlflow_spark_groups.training.learners.protocol import Learner

_NUMBERS = ("int", "uint", "float", "double", "bool", "decimal")


def learner_for(estimator: Any, job: Job, encoder: Encoder, may_be_fast: bool) -> Learner:
    if library := library_of(estimator):
        return ForecasterLearner(estimator, library, job, encoder)
    if estimators.is_function(estimator):
        return FunctionLearner(estimator, job, encoder)
    if estimators.is_spark_ml(estimator):
        from mlflow_spark_groups.training.learners.sparkml import SparkMLLearner

        return SparkMLLearner(estimator, job, encoder)
    is_numeric = all(
        column.type.startswith(_NUMBERS) and not column.dtype for column in job.spec.model_features
    )
    may_be_fast &= not job.weight and len(job.spec.targets) <= 1 and not stops_early(estimator)
    kind = fast.learner_class(estimator) if may_be_fast else EstimatorLearner
    return (kind if is_numeric or kind.takes_text else EstimatorLearner)(estimator, job, encoder)
