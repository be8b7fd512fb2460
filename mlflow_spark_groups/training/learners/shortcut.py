"""A shortcut for one group at a time, held to the estimator's own ``fit``."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from mlflow_spark_groups.pack.builder import Part
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners.estimator import FAST_FIT, Fitter, is_sampled
from mlflow_spark_groups.training.rows import Rows

# Gives the fitted model for features and a target, or None to leave the group to `fit`.
Shortcut = Callable[[np.ndarray, np.ndarray], Any]
SAVING = 1e-3  # seconds that a shortcut saves on a model, or on each tree of a forest, roughly


def same(ours: Any, own: Any) -> bool:
    """Whether two objects have the same types and attributes throughout, numbers to within 1e-9."""
    if type(ours) is not type(own):
        return False
    if isinstance(own, np.ndarray):
        if ours.dtype != own.dtype or ours.shape != own.shape:
            return False
        if own.dtype.names:
            return all(same(ours[name], own[name]) for name in own.dtype.names)
        if own.dtype.kind != "f":
            return same(ours.tolist(), own.tolist()) if own.dtype == object else np.array_equal(ours, own)
        scale = np.abs(own[np.isfinite(own)]).max(initial=1e-5)  # an array of zeros may hold rounding noise
        return np.allclose(ours, own, rtol=0, atol=1e-9 * scale, equal_nan=True)
    if isinstance(own, float | np.floating):
        return bool(
            ours == own or abs(ours - own) <= 1e-9 * max(abs(float(own)), 1) or (ours != ours and own != own)
        )
    if isinstance(own, dict):
        return ours.keys() == own.keys() and all(same(ours[key], own[key]) for key in own)
    if isinstance(own, list | tuple):
        return len(ours) == len(own) and all(map(same, ours, own))
    if own is None or isinstance(own, int | str | bytes | type | np.generic | np.dtype | set) or ours is own:
        return bool(ours == own)
    try:
        return same(ours.__reduce_ex__(4)[1:3], own.__reduce_ex__(4)[1:3])
    except TypeError:
        return False


class CheckedFitter(Fitter):
    def __init__(self, estimator: Any, job: Job, part: Part, make: Callable[[Any, Any], Shortcut]) -> None:
        super().__init__(estimator, job, part)
        self._make: Callable[[Any, Any], Shortcut] | None = make
        self._shortcut: Shortcut | None = None
        self._taken, self._forgone = 0, 0.0

    def fit_group(self, rows: Rows, group: int) -> Any:
        if self._make is None:
            return super().fit_group(rows, group)
        if self._shortcut is None:
            start = time.perf_counter()
            own = super().fit_group(rows, group)
            # Its check costs a fit, so it starts once it would have saved as much. `own` is its pattern.
            self._forgone += SAVING * getattr(own, "n_estimators", 1)
            if self._forgone > time.perf_counter() - start:
                self._shortcut = self._make(self.estimator, own)
                self._check(self._try(rows, group), own)
            return own
        if (model := self._try(rows, group)) is None:
            return super().fit_group(rows, group)
        if not is_sampled(self._taken):
            return model
        own = super().fit_group(rows, group)
        self._check(model, own)
        return own

    def _try(self, rows: Rows, group: int) -> Any:
        assert self._shortcut is not None
        if rows.matrix is None:
            return None
        try:
            span = rows.span(group)
            model = self._shortcut(rows.matrix[:, span].copy().T, rows.truth[span].copy())
        except Exception:  # `fit` then gives the error that users know
            return None
        self._taken += model is not None
        return model

    def _check(self, model: Any, own: Any) -> None:
        if model is not None and not same(model, own):
            self._make = None
            self.withdraw(FAST_FIT)
