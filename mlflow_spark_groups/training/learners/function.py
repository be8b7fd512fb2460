"""The learner for a function from a group's rows to a model."""

from __future__ import annotations

from mlflow_spark_groups.columns.column import names, parts_of
from mlflow_spark_groups.training.failures import time_limit
from mlflow_spark_groups.training.learners.estimator import EstimatorLearner
from mlflow_spark_groups.training.learners.protocol import Fitted
from mlflow_spark_groups.training.rows import Rows


class FunctionLearner(EstimatorLearner):
    def fit_group(self, rows: Rows, group: int) -> object:
        with time_limit(self.job.timeout):
            model = self.estimator(rows.frame(group, names(parts_of(self.job.columns))))
        if model is None:
            raise ValueError("the fit function returned None; return the model")
        return model

    def fit(self, rows: Rows) -> Fitted:
        # The function may refit one object for every group, so the stored copies are measured instead.
        fitted = super().fit(rows)
        fitted.models[:] = None
        return fitted
