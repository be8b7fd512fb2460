"""Random forests and extra trees, tree by tree, with the forest's own seeds and bootstrap draws.

Most of a small forest's fit goes into cloning, validating and seeding for each tree. All groups share one
seed, so the draws depend only on a group's size and are made once.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.utils import get_tags

from mlflow_spark_groups.evaluation.metrics import measure
from mlflow_spark_groups.frameworks.known_attributes import known_names, require_known
from mlflow_spark_groups.training.learners.fast.shortcut import ShortcutLearner

_FORESTS = (RandomForestRegressor, RandomForestClassifier, ExtraTreesRegressor, ExtraTreesClassifier)
_CRITERIA = ("squared_error", "absolute_error", "friedman_mse", "gini", "entropy", "log_loss")
_UNSUPPORTED = (
    "max_samples",
    "class_weight",
    "monotonic_cst",
    "warm_start",
    "verbose",
    "categorical_features",
)
_CACHED_DRAWS = 1 << 15  # rows times trees


def knows(estimator: Any) -> bool:
    return (
        type(estimator) in _FORESTS
        and vars(estimator).keys() <= known_names(estimator)
        and isinstance(estimator.random_state, int)
        and isinstance(estimator.oob_score, bool)
        and isinstance(estimator.criterion, str)
        and estimator.criterion in _CRITERIA
        and all(_is_off(getattr(estimator, name, None)) for name in _UNSUPPORTED)
    )


def _is_off(value: Any) -> bool:
    return value is None or (isinstance(value, int) and not value)


def _copy(estimator: Any, **attributes: Any) -> Any:
    copy = object.__new__(type(estimator))
    copy.__dict__ = vars(estimator) | attributes
    return copy


class Learner(ShortcutLearner):
    _tree: Any = None

    def _prepare(self, template: Any) -> None:
        self._random = np.random.RandomState()
        first = template.estimators_[0]
        require_known(template)  # its other attributes are copied to every group's forest
        tree, tags = type(first)(**first.get_params()), get_tags(first)
        tree.__sklearn_tags__ = lambda: tags  # a fit would build them four times
        # The wrapper only checks parameters, as the first fit did.
        self._fit = inspect.unwrap(type(first).fit)
        self._seeds = [tree.random_state for tree in template.estimators_]
        self._cached_draws = lru_cache(256)(lambda rows: list(self._draws(rows)))
        self._tree = tree

    def _draws(self, rows: int) -> Iterator[np.ndarray]:
        """For each tree, how often it draws each row."""
        for seed in self._seeds:
            self._random.seed(seed)  # far quicker than making a generator
            yield np.bincount(self._random.randint(0, rows, rows), minlength=rows).astype(np.float64)

    def shortcut(self, X: np.ndarray, y: np.ndarray) -> object:
        if self._tree is None:
            self._prepare(self.template)
        template, rows, X = self.template, len(y), np.ascontiguousarray(X, np.float32)
        if not np.isfinite(X.sum()) or rows * len(self._seeds) > 1 << 24:
            return None
        fitted: dict[str, Any] = {
            "_n_samples": rows,
            "_n_samples_bootstrap": rows if template.bootstrap else None,
        }
        if hasattr(template, "classes_"):
            if y.dtype.kind == "f" and (y % 1).any():
                return None
            classes, y = np.unique(y, return_inverse=True)
            fitted |= {"classes_": classes, "n_classes_": len(classes)}
        target = y.astype(np.float64).reshape(rows, 1)
        if not np.isfinite(target.sum()):
            return None
        draws = self._cached_draws if rows * len(self._seeds) <= _CACHED_DRAWS else self._draws
        tree_weights = draws(rows) if template.bootstrap else [None] * len(self._seeds)
        trees = []
        with config_context(assume_finite=True):
            for seed, weights in zip(self._seeds, tree_weights, strict=True):
                self._random.seed(seed)
                tree = _copy(self._tree, random_state=self._random)
                self._fit(tree, X, target, weights, check_input=False)
                tree.random_state = seed
                del tree.__sklearn_tags__
                trees.append(tree)
        if template.oob_score:
            fitted |= _out_of_bag(trees, draws(rows), X, y, "classes_" in fitted)
        return _copy(template, estimators_=trees, **fitted)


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
