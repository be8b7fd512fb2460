"""XGBoost's estimators as a loop of native updates, with the parameters that the first ``fit`` worked out.

``fit`` also converts a frame, compares feature names in every round, and saves and reloads the model.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from mlflow_spark_groups.frameworks.known_attributes import require_known
from mlflow_spark_groups.internals.boosters import update_xgboost
from mlflow_spark_groups.training.learners.fast.ensembles import is_plain
from mlflow_spark_groups.training.learners.fast.shortcut import ShortcutLearner, copy_with


def knows(estimator: Any) -> bool:
    kind = type(estimator)
    return (
        kind.__module__ == "xgboost.sklearn"
        and kind.__name__ in ("XGBRegressor", "XGBClassifier")
        and is_plain(estimator, "callbacks", "early_stopping_rounds", "feature_types", "feature_weights")
        and isinstance(estimator.objective, str)
        and isinstance(estimator.eval_metric, str | None)
        and estimator.device in (None, "cpu")
    )


class Learner(ShortcutLearner):
    @cached_property
    def _parameters(self) -> dict[str, Any]:
        template = self.template
        require_known(template)  # its attributes are copied to every group
        require_known(template.get_booster())
        classes = {"num_class": template.n_classes_} if getattr(template, "n_classes_", 0) > 2 else {}
        return template.get_xgb_params() | classes | {"eval_metric": template.eval_metric}

    def _feature_types(self, first: Any, X: np.ndarray) -> list[str]:
        """As in the group's frame, where a null turns integers and booleans into floats."""
        whole = {
            c.name: "i" if c.type == "bool" else "int" for c in self.job.spec.model_features if c.is_whole
        }
        columns = zip(first.feature_names, first.feature_types, np.isnan(X.sum(axis=0)), strict=True)
        return ["float" if has_null else whole.get(name, kind) for name, kind, has_null in columns]

    def shortcut(self, X: np.ndarray, y: np.ndarray) -> object:
        from xgboost import Booster, config_context

        template, first = self.template, self.template.get_booster()
        if y.dtype.kind not in "fiub":
            return None
        if hasattr(template, "n_classes_") and not np.array_equal(np.unique(y), template.classes_):
            return None
        with config_context(verbosity=template.verbosity):
            matrix = template._create_dmatrix(
                ref=None,
                data=np.ascontiguousarray(X),
                label=y,
                missing=template.missing,
                feature_names=first.feature_names,
                feature_types=first.feature_types and self._feature_types(first, X),
            )
            booster = Booster(self._parameters, [matrix])
            update_xgboost(booster, matrix, template.get_num_boosting_rounds())
            booster.eval_set([])  # settles its default metric, as fit does
        return copy_with(template, _Booster=booster)
