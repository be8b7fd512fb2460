"""Private names of scikit-learn's tree builder and ensembles."""

from __future__ import annotations

from math import ceil
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.ensemble import _bagging, _gb, _iforest
from sklearn.tree import _classes


class Grower:
    """Runs scikit-learn's builder for many trees with the parameters of one fitted tree, on the same features.

    A tree's own ``fit`` checks its inputs and sets up a builder each time, which takes longer than a small
    tree does to grow. ``X`` is finite float32, and ``random`` has the ``randint`` that seeds each tree.
    """

    def __init__(self, like: Any, X: np.ndarray, random: Any, classes: int = 0) -> None:
        if like.min_weight_fraction_leaf or like.monotonic_cst is not None:
            raise NotImplementedError("these depend on more than the number of rows")
        rows, self._X, self._like = len(X), X, like
        self._shape = X.shape[1], np.array([classes or 1], np.intp), 1
        if hasattr(like, "is_categorical_"):  # from release 1.10 on, the number of categories of each feature
            self._shape += (np.full(X.shape[1], -1, np.intp),)  # type: ignore[assignment]
        leaf, split = (
            int(size) if isinstance(size, Integral) else ceil(size * rows)
            for size in (like.min_samples_leaf, like.min_samples_split)
        )
        criterion = (
            _classes.CRITERIA_CLF[like.criterion](1, self._shape[1])
            if classes
            else _classes.CRITERIA_REG[like.criterion](1, rows)
        )
        splitter = _classes.DENSE_SPLITTERS[like.splitter](
            criterion, like.max_features_, leaf, 0, random, None
        )
        common = splitter, max(split, 2 * leaf), leaf, 0, like.max_depth or np.iinfo(np.int32).max
        self._builder = (
            _classes.DepthFirstTreeBuilder(*common, like.min_impurity_decrease)
            if like.max_leaf_nodes is None
            else _classes.BestFirstTreeBuilder(*common, like.max_leaf_nodes, like.min_impurity_decrease)
        )

    def grow(self, y: np.ndarray, weights: np.ndarray | None, random_state: Any) -> Any:
        """A fitted tree estimator. ``y`` is one contiguous column of float64."""
        estimator = object.__new__(type(self._like))
        estimator.__dict__ = vars(self._like).copy()
        estimator.random_state, estimator.tree_ = random_state, _classes.Tree(*self._shape)
        self._builder.build(estimator.tree_, self._X, y, weights, None)
        if estimator.ccp_alpha:
            estimator._prune_tree()
        return estimator


def bag(forest: Any, random: np.random.RandomState, rows: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The features and the ``size`` rows that an isolation forest draws for one tree."""
    draw = _bagging._generate_indices
    features = draw(random, False, forest.n_features_in_, forest._max_features)
    return features, draw(random, forest.bootstrap, rows, size)


average_path_length = _iforest._average_path_length
update_leaves = _gb._update_terminal_regions
