"""Random forests and extra trees, tree by tree, with the forest's own seeds and bootstrap draws.

Most of a small forest's fit goes into cloning, validating and seeding for each tree. All groups share one
seed, so the draws depend only on a group's size and are made once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)

from mlflow_spark_groups.evaluation.metrics import measure
from mlflow_spark_groups.frameworks.known_attributes import require_known
from mlflow_spark_groups.training.learners.fast.ensembles import (
    CACHED_DRAWS,
    FirstDraw,
    encode_labels,
    finite,
    is_plain,
)
from mlflow_spark_groups.training.learners.fast.shortcut import ShortcutLearner, copy_with

_FORESTS = (RandomForestRegressor, RandomForestClassifier, ExtraTreesRegressor, ExtraTreesClassifier)
_CRITERIA = ("squared_error", "absolute_error", "friedman_mse", "gini", "entropy", "log_loss")
_UNSUPPORTED = (
    *("max_samples", "class_weight", "monotonic_cst", "min_weight_fraction_leaf"),
    *("warm_start", "verbose", "categorical_features"),
)


def knows(estimator: Any) -> bool:
    return (
        type(estimator) in _FORESTS
        and is_plain(estimator, *_UNSUPPORTED)
        and isinstance(estimator.oob_score, bool)
        and isinstance(estimator.criterion, str)
        and estimator.criterion in _CRITERIA
    )


class Learner(ShortcutLearner):
    @cached_property
    def _seeds(self) -> list[int]:
        require_known(self.template)  # the attributes that are not set here are copied to every group
        require_known(self.template.estimators_[0])
        return [tree.random_state for tree in self.template.estimators_]

    @cached_property
    def _cached_draws(self) -> Callable[[int], Iterable[np.ndarray]]:
        return lru_cache(256)(lambda rows: list(self._draws(rows)))

    def _draws(self, rows: int) -> Iterator[np.ndarray]:
        """For each tree, how often it draws each row."""
        random = np.random.RandomState()
        for seed in self._seeds:
            random.seed(seed)  # far quicker than making a generator
            yield np.bincount(random.randint(0, rows, rows), minlength=rows).astype(np.float64)

    def shortcut(self, X: np.ndarray, y: np.ndarray) -> object:
        from mlflow_spark_groups.internals.trees import Grower

        template, rows, X = self.template, len(y), finite(X, np.float32)
        if rows * len(self._seeds) > 1 << 24:
            return None
        fitted: dict[str, Any] = {
            "_n_samples": rows,
            "_n_samples_bootstrap": rows if template.bootstrap else None,
        }
        like, random = template.estimators_[0], FirstDraw()
        if hasattr(template, "classes_"):
            classes, y = encode_labels(y)
            fitted |= {"classes_": classes, "n_classes_": len(classes)}
            codes = np.arange(len(classes), dtype=like.classes_.dtype)
            like = copy_with(like, classes_=codes, n_classes_=np.intp(len(classes)))
        target = finite(y, np.float64).reshape(rows, 1)
        draws = self._cached_draws if rows * len(self._seeds) <= CACHED_DRAWS else self._draws
        tree_weights = draws(rows) if template.bootstrap else [None] * len(self._seeds)
        grower, trees = Grower(like, X, random, fitted.get("n_classes_", 0)), []
        for seed, weights in zip(self._seeds, tree_weights, strict=True):
            random.seed = seed
            trees.append(grower.grow(target, weights, seed))
        if template.oob_score:
            fitted |= _out_of_bag(trees, draws(rows), X, y, "classes_" in fitted)
        return copy_with(template, estimators_=trees, **fitted)


def _out_of_bag(
    trees: list[Any], draws: Iterable[np.ndarray], X: np.ndarray, y: np.ndarray, classify: bool
) -> dict[str, Any]:
    total, votes = np.zeros((len(y), trees[0].tree_.max_n_classes)), np.zeros((len(y), 1))
    for tree, counts in zip(trees, draws, strict=True):  # all trees' answers at once could take gigabytes
        unseen = counts[:, None] == 0
        total += tree.tree_.predict(X).reshape(total.shape) * unseen
        votes += unseen
    mean = total / np.maximum(votes, 1)
    if classify:
        return {"oob_decision_function_": mean, "oob_score_": float((mean.argmax(axis=1) == y).mean())}
    return {"oob_prediction_": mean[:, 0], "oob_score_": float(measure(y, mean[:, 0], False)["r2"][0])}
