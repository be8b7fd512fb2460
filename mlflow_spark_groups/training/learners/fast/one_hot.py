"""The one-hot encoder, for all the groups at once that have the same categories."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.preprocessing import OneHotEncoder

from mlflow_spark_groups.training.learners.fast.batch import Batch
from mlflow_spark_groups.training.learners.fast.batch_model import fitted_on, is_plain, quiet_fit
from mlflow_spark_groups.training.learners.fast.stack import Feature, Stack

_KNOWN_VALUES = {
    "categories": ("auto",),
    "drop": (None, "first", "if_binary"),
    "dtype": (np.float64, float),
    "min_frequency": (None,),
    "max_categories": (None,),
    "feature_name_combiner": ("concat",),
}


def knows(estimator: Any) -> bool:
    return is_plain(estimator, OneHotEncoder) and all(
        isinstance(value := getattr(estimator, name), str | type | None) and value in values
        for name, values in _KNOWN_VALUES.items()
    )


def _categories(feature: Feature, values: np.ndarray) -> np.ndarray | None:
    """None where the stack cannot tell what scikit-learn would find."""
    if feature.labels is None:
        return values.astype(feature.dtype) if np.abs(values).max() < 2**53 else None
    labels = feature.labels[values.astype(int)]
    return labels if isinstance(labels[0], str) else None  # nothing but nulls may be read as floats


def _values(feature: Feature, categories: np.ndarray) -> np.ndarray:
    """The categories as the stack holds them."""
    if feature.labels is None:
        return categories.astype(np.float64)
    words = feature.labels[:-1]  # the last label may be null, which does not sort
    if pd.isna(categories[-1]):
        return np.append(words.searchsorted(categories[:-1]), len(words))
    return words.searchsorted(categories)


class Transformer:
    def __init__(self, estimator: Any) -> None:
        self._template = quiet_fit(estimator)

    def fit(self, stack: Stack) -> Iterator[Batch]:
        if not stack.features:
            return
        by_values = defaultdict(list)
        for group, span in enumerate(stack.spans):
            by_values[tuple(np.unique(column[span]).tobytes() for column in stack.X)].append(group)
        for found, groups in by_values.items():
            categories = [
                _categories(f, np.frombuffer(v)) for f, v in zip(stack.features, found, strict=True)
            ]
            counts = [len(values) for values in categories if values is not None]
            if len(counts) == len(categories):
                model = self._encoder(stack, categories, counts)
                yield from ((run, model) for run in stack.runs(np.array(groups), sum(counts)))

    def _encoder(self, stack: Stack, categories: list[Any], counts: list[int]) -> Any:
        drop = self._template.drop
        drops = [drop == "first" or (drop == "if_binary" and count == 2) for count in counts]
        dropped = np.array([0 if is_dropped else None for is_dropped in drops], object) if drop else None
        return fitted_on(
            stack,
            self._template,
            {},
            categories_=categories,
            drop_idx_=dropped,
            _drop_idx_after_grouping=dropped,
            _n_features_outs=[count - is_dropped for count, is_dropped in zip(counts, drops, strict=True)],
        )

    def transform(self, model: Any, stack: Stack) -> Stack:
        takes_unknown = model.handle_unknown in ("ignore", "infrequent_if_exist") and not model.drop
        parts, is_known = [], np.ones(len(stack.y), bool)
        for place, feature in enumerate(stack.features):
            matches = _values(feature, model.categories_[place])[:, None] == stack.X[place]
            is_known &= takes_unknown or matches.any(axis=0)
            parts.append(matches[len(matches) - model._n_features_outs[place] :])
        X = np.concatenate(parts, dtype=np.float64)
        X[:, ~is_known] = np.nan
        return stack.transformed(X, "sparse" if model.sparse_output else "C")
