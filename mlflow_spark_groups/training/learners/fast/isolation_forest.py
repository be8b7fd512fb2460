"""Isolation forests, tree by tree, with the forest's own seeds and draws.

Their trees need no search, so nearly all of ``fit`` goes into cloning, validating and seeding for each tree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from sklearn.ensemble import IsolationForest

from mlflow_spark_groups.frameworks.known_attributes import require_known, require_names
from mlflow_spark_groups.training.learners.fast.ensembles import CACHED_DRAWS, FirstDraw, finite
from mlflow_spark_groups.training.learners.fast.shortcut import ShortcutLearner, copy_with

_PARAMETERS = """
    bootstrap bootstrap_features contamination estimator max_features max_samples n_estimators n_jobs oob_score
    random_state verbose warm_start
""".split()  # noqa: SIM905
_FITTED = """
    _average_path_length_per_tree _decision_path_lengths _max_features _max_samples _n_samples _sample_weight
    _seeds estimator_ estimator_params estimators_ estimators_features_ feature_names_in_ max_samples_
    n_features_in_ offset_
""".split()  # noqa: SIM905


def knows(estimator: Any) -> bool:
    return (
        type(estimator) is IsolationForest
        and vars(estimator).keys() <= {*_PARAMETERS, "estimator_params"}
        and isinstance(estimator.random_state, int)
        and not (estimator.warm_start or estimator.verbose)
    )


class Learner(ShortcutLearner):
    @cached_property
    def _cached_draws(self) -> Callable[[int, int], Iterable[tuple[np.ndarray, np.ndarray]]]:
        return lru_cache(256)(lambda rows, size: list(self._draws(rows, size)))

    def _draws(self, rows: int, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each tree, its features and how often it draws each row."""
        from mlflow_spark_groups.internals.trees import bag

        random = np.random.RandomState()
        for seed in self.template._seeds:
            random.seed(seed)  # far quicker than making a generator
            features, drawn = bag(self.template, random, rows, size)
            yield features, np.bincount(drawn, minlength=rows).astype(np.float64)

    def shortcut(self, X: np.ndarray, y: np.ndarray | None) -> object:
        from mlflow_spark_groups.internals.trees import Grower, average_path_length

        template, rows, X = self.template, len(X), finite(X, np.float32)
        # The attributes that are not set here are copied to every group.
        require_names("IsolationForest", vars(template), {*_PARAMETERS, *_FITTED})
        require_known(template.estimators_[0])
        size = min(256, rows) if template.max_samples == "auto" else template.max_samples
        size = int(size * rows) if isinstance(size, float) else size
        if not 0 < size <= rows:
            return None
        depth = int(np.ceil(np.log2(max(size, 2))))
        like, random = copy_with(template.estimators_[0], max_depth=depth), FirstDraw()
        noise = np.random.RandomState(template.random_state).uniform(size=(rows, 1))
        draws = self._cached_draws if rows * template.n_estimators <= CACHED_DRAWS else self._draws
        on_all = Grower(like, X, random) if template._max_features == X.shape[1] else None
        trees, tree_features = [], []
        for first, (features, weights) in zip(template.estimators_, draws(rows, size), strict=True):
            random.seed = first.random_state
            trees.append((on_all or Grower(like, X[:, features], random)).grow(noise, weights, random.seed))
            tree_features.append(features)
        lengths = average_path_length(np.arange(rows + 1))
        model = copy_with(
            template,
            estimator_=copy_with(template.estimator_, max_depth=depth),
            estimators_=trees,
            estimators_features_=tree_features,
            max_samples_=size,
            _max_samples=size,
            _n_samples=rows,
            _average_path_length_per_tree=tuple(lengths[tree.tree_.n_node_samples] for tree in trees),
            _decision_path_lengths=tuple(tree.tree_.compute_node_depths() for tree in trees),
        )
        if template.contamination != "auto":
            model.offset_ = np.percentile(model._score_samples(X), 100.0 * template.contamination)
        return model
