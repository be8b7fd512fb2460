"""What the fast learners of tree ensembles share."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from mlflow_spark_groups.frameworks.known_attributes import known_names

CACHED_DRAWS = 1 << 15  # rows times trees, up to which the draws for a size of group are kept


def is_plain(estimator: Any, *unsupported: str) -> bool:
    """Whether it has a fixed seed, only known parameters, and none of these switched on."""
    values = (getattr(estimator, name, None) for name in unsupported)
    return (
        vars(estimator).keys() <= known_names(estimator)
        and isinstance(estimator.random_state, int)
        and all(value is None or (isinstance(value, int | float) and not value) for value in values)
    )


def finite(values: np.ndarray, dtype: type) -> np.ndarray:
    with np.errstate(all="ignore"):
        converted: np.ndarray = np.ascontiguousarray(values, dtype)
        if not np.isfinite(converted.sum()):
            raise ValueError("missing and infinite values are left to fit")
    return converted


def encode_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and each row's position among them."""
    if (y.dtype.kind == "f" and (y % 1).any()) or (y.dtype == object and not isinstance(y[0], str)):
        raise ValueError("fit refuses such labels")
    return np.unique(y, return_inverse=True)


class FirstDraw:
    """Stands for ``RandomState(seed)`` in a tree, which draws one number. Seeding takes longer than a small tree."""

    seed = 0

    def randint(self, low: int, high: int) -> int:
        return _first_draw(self.seed, low, high)


@lru_cache(1 << 12)
def _first_draw(seed: int, low: int, high: int) -> int:
    return np.random.RandomState(seed).randint(low, high)
