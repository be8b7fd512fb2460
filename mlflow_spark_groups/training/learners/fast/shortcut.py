"""The base of the learners that have a quicker way to fit one group, and check it against ``fit``."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from mlflow_spark_groups.compiled.tolerance import DOUBLE_TOLERANCE
from mlflow_spark_groups.training.encoder import FAST_FIT, FailedCheck, is_sampled
from mlflow_spark_groups.training.failures import time_limit
from mlflow_spark_groups.training.learners.estimator import EstimatorLearner
from mlflow_spark_groups.training.rows import Rows

SAVING = 1e-3  # seconds that a shortcut saves on a model, or on each tree of a forest, roughly
_TIMINGS = {
    "mean_fit_time",
    "std_fit_time",
    "mean_score_time",
    "std_score_time",
    "refit_time_",
}  # of a search


def same(ours: Any, theirs: Any) -> bool:
    """Whether two objects have the same types and attributes throughout, numbers to within the tolerance."""
    if type(ours) is not type(theirs):
        return False
    if ours is theirs:
        return True
    if isinstance(theirs, np.ma.MaskedArray):  # what is under the mask is arbitrary
        return ours.dtype == theirs.dtype and same(ours.tolist(), theirs.tolist())
    if isinstance(theirs, np.ndarray):
        if ours.dtype != theirs.dtype or ours.shape != theirs.shape:
            return False
        if not theirs.dtype.hasobject and ours.tobytes() == theirs.tobytes():
            return True
        if theirs.dtype.names:
            return all(same(ours[name], theirs[name]) for name in theirs.dtype.names)
        if theirs.dtype.kind != "f":
            return (
                same(ours.tolist(), theirs.tolist())
                if theirs.dtype == object
                else np.array_equal(ours, theirs)
            )
        scale = np.abs(theirs[np.isfinite(theirs)]).max(
            initial=1e-5
        )  # an array of zeros may hold rounding noise
        return np.allclose(ours, theirs, rtol=0, atol=DOUBLE_TOLERANCE * scale, equal_nan=True)
    if isinstance(theirs, float | np.floating):
        return bool(
            ours == theirs
            or abs(ours - theirs) <= DOUBLE_TOLERANCE * max(abs(float(theirs)), 1)
            or (ours != ours and theirs != theirs)
        )
    if isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(
            key in _TIMINGS or same(ours[key], theirs[key]) for key in theirs
        )
    if isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(same, ours, theirs))
    if isinstance(theirs, int | str | bytes | type | np.generic | np.dtype | set):
        return bool(ours == theirs)
    try:
        return same(ours.__reduce_ex__(4)[1:3], theirs.__reduce_ex__(4)[1:3])
    except TypeError:
        return False


def copy_with(estimator: Any, **attributes: Any) -> Any:
    copy = object.__new__(type(estimator))
    copy.__dict__ = vars(estimator) | attributes
    return copy


def require_same(ours: object, theirs: object) -> None:
    if not same(ours, theirs):
        raise FailedCheck(FAST_FIT, f"it gave another {type(theirs).__name__} than fit does")


class ShortcutLearner(EstimatorLearner):
    template: Any = None  # the model from the estimator's own fit that the shortcut started with
    taken, _missed_savings = 0, 0.0

    def shortcut(self, X: np.ndarray, y: Any) -> object:
        """The fitted model. Returning None, or raising, leaves the group to the estimator's own ``fit``."""
        raise NotImplementedError

    def check(self, quick: Any, model: Any) -> None:
        """Raise `FailedCheck` unless the shortcut's model is the one that ``fit`` gave."""
        require_same(quick, model)

    def fit_group(self, rows: Rows, group: int) -> Any:
        if self.template is None:
            start = time.perf_counter()
            model = super().fit_group(rows, group)
            # The first check costs a fit, so the shortcut starts once it would have saved as much.
            self._missed_savings += SAVING * (getattr(model, "n_estimators", 1) or 100)
            if self._missed_savings < time.perf_counter() - start:
                return model
            self.template = model
            quick = self._try(rows, group)
        elif (quick := self._try(rows, group)) is not None and not is_sampled(self.taken):
            return quick
        else:
            model = super().fit_group(rows, group)
        if quick is not None:
            self.check(quick, model)
        return model

    def _try(self, rows: Rows, group: int) -> object:
        span = rows.span(group)
        if rows.matrix is None:
            return None
        try:
            with time_limit(self.job.timeout):
                y = rows.truth[span].copy() if self.job.spec.targets else None
                model = self.shortcut(rows.matrix[:, span].copy().T, y)
        except Exception:  # `fit` then works, or gives the error that users know
            return None
        self.taken += model is not None
        return model
