"""Least squares and ridge, for many groups at once.

Where rounding could decide more than the last digits (a nearly constant column, a nearly singular system), only
the estimator's own arithmetic gives its answer, so such a group is left to ``fit``.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.linear_model import LinearRegression, Ridge

from mlflow_spark_groups.training.learners.fast.batch import Batch
from mlflow_spark_groups.training.learners.fast.batch_model import (
    fitted_on,
    is_plain,
    linear_predictions,
    quiet_fit,
)
from mlflow_spark_groups.training.learners.fast.stack import Stack

Arrays = dict[str, np.ndarray]
EPSILON = np.finfo(np.float64).eps
WORST_CONDITION = 1e5  # costs five of float64's sixteen digits, and the promise is nine


def knows(estimator: Any) -> bool:
    if not is_plain(estimator, LinearRegression, Ridge) or estimator.positive:
        return False
    return type(estimator) is LinearRegression or (
        estimator.solver in ("auto", "cholesky")
        and isinstance(estimator.alpha, int | float)
        and estimator.alpha > 0
    )


class Fitter:
    saved_fits = 1
    predict = staticmethod(linear_predictions)

    def __init__(self, estimator: Any, learner: object) -> None:
        self._template = quiet_fit(estimator)

    def fit(self, stack: Stack) -> Iterator[Batch]:
        if not (stack.is_double and stack.has_double_target):
            return
        model, width = self._template, len(stack.X)
        is_sure = self._is_well_scaled(stack)
        centred, means, level = stack.centred() if model.fit_intercept else (stack, 0.0, 0.0)
        # Rows of zeros change no solution, so groups of about one size are padded to the same.
        lengths = np.where(stack.sizes > max(width, 16), 1 << np.frexp(stack.sizes - 1)[1], stack.sizes)
        solve = _ridge if type(model) is Ridge else _least_squares
        arrays: Arrays = {"coef_": np.zeros((len(stack), width))}
        if type(model) is not Ridge:
            arrays |= {"singular_": np.zeros((len(stack), width)), "rank_": np.zeros(len(stack), np.int64)}
        for length in np.unique(lengths[is_sure]).tolist():
            groups = np.flatnonzero(is_sure & (lengths == length))
            with np.errstate(all="ignore"):
                found, is_sure[groups] = solve(model, *_padded(centred, groups, length), stack.sizes[groups])
            for name, values in found.items():
                if name == "singular_":  # a group has no more of them than rows
                    arrays[name][groups, : values.shape[1]] = values
                else:
                    arrays[name][groups] = values
        if model.fit_intercept:
            arrays["intercept_"] = level - (means * arrays["coef_"]).sum(axis=1)
        spectra = np.minimum(stack.sizes, width if "singular_" in arrays else 0)
        for spectrum in np.unique(spectra[is_sure]).tolist():
            groups = np.flatnonzero(is_sure & (spectra == spectrum))
            found = {
                name: v[groups, :spectrum] if name == "singular_" else v[groups] for name, v in arrays.items()
            }
            yield groups, fitted_on(stack, model, found)

    def _is_well_scaled(self, stack: Stack) -> np.ndarray:
        low, high = stack.reduce(np.minimum, stack.X), stack.reduce(np.maximum, stack.X)
        size, is_constant = np.maximum(-low, high), low == high
        is_sure = (is_constant | ((high - low) * WORST_CONDITION > np.maximum(size, 1e-8))).all(axis=1)
        if type(self._template) is not Ridge:
            # Centring a constant column leaves rounding noise, which least squares would fit.
            centres_exactly = (size % 1 == 0) & (size < 2**30)
            is_sure &= (stack.sizes == 1) | (~is_constant | centres_exactly).all(axis=1) & ~is_constant.all(
                axis=1
            )
        return is_sure


def _padded(stack: Stack, groups: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """X as (groups, features, rows), and y as (groups, rows, 1)."""
    rows, is_real = (
        stack.starts[groups, None] + np.arange(length),
        np.arange(length) < stack.sizes[groups, None],
    )
    X = stack.X.take(rows, axis=1, mode="clip")  # indexing would scatter a column's rows
    if not is_real.all():
        X *= is_real
    return X.transpose(1, 0, 2), (stack.y.take(rows, mode="clip") * is_real)[:, :, None].astype(np.float64)


def _ridge(model: Any, X: np.ndarray, y: np.ndarray, sizes: np.ndarray) -> tuple[Arrays, np.ndarray]:
    # The system has an unknown per feature or per row, whichever are fewer, so it is never larger than X.
    is_wide, transposed = X.shape[1] > X.shape[2], X.transpose(0, 2, 1)
    identity = np.eye(min(X.shape[1:]))
    gram = (transposed @ X if is_wide else X @ transposed) + model.alpha * identity
    is_sure = np.linalg.norm(gram, axis=(1, 2)) < WORST_CONDITION * model.alpha  # above the top eigenvalue
    # With more rows than features, scikit-learn's Cholesky factors do not mind the columns' scales.
    if not is_wide and not is_sure.all():
        norms = np.sqrt(np.diagonal(gram[~is_sure], axis1=1, axis2=2))
        spectrum = np.linalg.eigvalsh(gram[~is_sure] / norms[:, :, None] / norms[:, None, :])
        is_sure[~is_sure] = spectrum[:, -1] < WORST_CONDITION * spectrum[:, 0]
    gram[~is_sure] = identity
    weights = X @ np.linalg.solve(gram, y) if is_wide else np.linalg.solve(gram, X @ y)
    return {"coef_": weights[:, :, 0]}, is_sure


def _least_squares(model: Any, X: np.ndarray, y: np.ndarray, sizes: np.ndarray) -> tuple[Arrays, np.ndarray]:
    left, singular, right = np.linalg.svd(X, full_matrices=False)
    largest, longest = singular[:, :1], np.maximum(sizes, X.shape[1])[:, None]
    # Releases of scikit-learn cut the spectrum at different places, but all of them between these two.
    counts = singular > largest * max(10 / WORST_CONDITION, 10 * getattr(model, "tol", 0))
    is_noise = singular <= largest * np.minimum(EPSILON * longest / 4, getattr(model, "tol", 1))
    along = np.where(counts, (right @ y)[:, :, 0] / singular, 0)
    found = {"coef_": (left @ along[:, :, None])[:, :, 0], "singular_": singular, "rank_": counts.sum(axis=1)}
    return found, (counts | is_noise).all(axis=1)
