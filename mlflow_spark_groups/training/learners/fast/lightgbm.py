"""LightGBM's estimators as a loop of ``Booster.update``, with the parameters that the first ``fit`` worked out.

``fit`` also converts a frame, counts the machine's cores, runs callbacks, and saves and reloads the model.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from functools import cached_property
from typing import Any

import numpy as np

from mlflow_spark_groups.frameworks.known_attributes import known_names, require_known, require_names
from mlflow_spark_groups.internals.boosters import with_aliases
from mlflow_spark_groups.training.learners.fast.ensembles import encode_labels
from mlflow_spark_groups.training.learners.fast.shortcut import ShortcutLearner, copy_with

# LightGBM's Python code acts on these. It hands every other parameter on as it is.
_UNSUPPORTED = ("early_stopping_round", "categorical_feature", "machines", "objective", "boosting")


def knows(estimator: Any) -> bool:
    kind = type(estimator)
    return (
        kind.__module__ == "lightgbm.sklearn"
        and kind.__name__ in ("LGBMRegressor", "LGBMClassifier")
        and vars(estimator).keys() <= known_names(estimator) | estimator._other_params.keys()
        and with_aliases(_UNSUPPORTED).isdisjoint(estimator._other_params)
        and isinstance(estimator.random_state, int)
        and isinstance(estimator.objective, str | None)
        and estimator.class_weight is None
    )


class Learner(ShortcutLearner):
    @cached_property
    def _names(self) -> list[str]:
        template = self.template  # the attributes that `shortcut` does not set are copied to every group
        require_names(
            "LightGBM", vars(template).keys() - template._other_params.keys(), known_names(template)
        )
        require_known(template.booster_)
        return template.booster_.feature_name()

    def shortcut(self, X: np.ndarray, y: np.ndarray) -> object:
        from lightgbm import Booster, Dataset

        template, first, fitted = self.template, self.template.booster_, dict[str, Any]()
        if hasattr(template, "classes_"):
            classes, y = encode_labels(y)
            if len(classes) != template.n_classes_:  # the parameters depend on it
                return None
            fitted["_classes"], fitted["_le"] = classes, copy_with(template._le, classes_=classes)
            fitted["_class_map"] = dict(zip(classes, np.arange(len(classes)), strict=True))
        if first.pandas_categorical is not None:  # fitted on a frame, whose integers it does not round
            X = X.astype(np.result_type(X, np.float32), copy=False)
        if len(y) < 2 or y.dtype.kind not in "fiub" or not np.isfinite(y).all():
            return None
        dataset = Dataset(X, y, feature_name=self._names, params=first.params)
        booster = Booster(first.params, dataset)
        no_split = [booster.update() for _ in range(first.params["num_iterations"])]
        if no_split[0] or booster.num_model_per_iteration() > 1 or first.params["boosting_type"] == "rf":
            booster.model_from_string(booster.model_to_string())  # which drops the weight of a lone leaf
        booster.free_dataset()._free_buffer()
        booster.train_set = dataset  # which its native part still points to; a pickle leaves it out
        booster.best_iteration, booster.best_score = 0, defaultdict(OrderedDict)
        booster.pandas_categorical = first.pandas_categorical
        return copy_with(template, _Booster=booster, _best_score=booster.best_score, **fitted)
