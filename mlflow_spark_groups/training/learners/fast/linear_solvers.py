"""scikit-learn's scalers and least squares over a stack of groups: ``X`` is (groups, features, rows).

Each also says which groups it is sure of. Where rounding could decide more than the last digits (a nearly
constant column, a nearly singular system), only the estimator's own arithmetic gives its answer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler

Fit = dict[str, np.ndarray]
EPSILON = np.finfo(np.float64).eps
WORST_CONDITION = 1e5  # costs five of float64's sixteen digits, and the promise is nine


def _seen(X: np.ndarray) -> Fit:
    return {"n_samples_seen_": np.full(len(X), X.shape[2])}


def _nonzero(scale: np.ndarray) -> np.ndarray:
    return np.where(scale < 10 * EPSILON, 1.0, scale)


def _standard(scaler: Any, X: np.ndarray, is_constant: np.ndarray) -> tuple[Fit, np.ndarray]:
    fit, mean = _seen(X), X.mean(axis=2)
    centred = X - mean[:, :, None]
    if scaler.with_mean or scaler.with_std:
        fit["mean_"] = mean
    X = centred if scaler.with_mean else X
    if scaler.with_std:
        fit["var_"] = np.where(is_constant, 0.0, np.einsum("gfr,gfr->gf", centred, centred) / X.shape[2])
        fit["scale_"] = np.where(is_constant, 1.0, np.sqrt(fit["var_"]))
        X = X / fit["scale_"][:, :, None]
    return fit, X


def _min_max(scaler: Any, X: np.ndarray, is_constant: np.ndarray) -> tuple[Fit, np.ndarray]:
    (bottom, top), low, high = scaler.feature_range, X.min(axis=2), X.max(axis=2)
    scale = (top - bottom) / _nonzero(high - low)
    fit = {
        "scale_": scale,
        "min_": bottom - low * scale,
        "data_min_": low,
        "data_max_": high,
        "data_range_": high - low,
    }
    return fit | _seen(X), X * scale[:, :, None] + fit["min_"][:, :, None]


def _max_abs(scaler: Any, X: np.ndarray, is_constant: np.ndarray) -> tuple[Fit, np.ndarray]:
    largest = np.abs(X).max(axis=2)
    return {"max_abs_": largest, "scale_": _nonzero(largest), **_seen(X)}, X / _nonzero(largest)[:, :, None]


SCALERS: dict[type, Callable[[Any, np.ndarray, np.ndarray], tuple[Fit, np.ndarray]]] = {
    StandardScaler: _standard,
    MinMaxScaler: _min_max,
    MaxAbsScaler: _max_abs,
}


def _ridge(model: Any, X: np.ndarray, y: np.ndarray) -> tuple[Fit, np.ndarray]:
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
    y = y[:, :, None]
    weights = X @ np.linalg.solve(gram, y) if is_wide else np.linalg.solve(gram, X @ y)
    return {"coef_": weights[:, :, 0]}, is_sure


def _least_squares(model: Any, X: np.ndarray, y: np.ndarray) -> tuple[Fit, np.ndarray]:
    left, singular, right = np.linalg.svd(X, full_matrices=False)
    largest = singular[:, :1]
    # Releases of scikit-learn cut the spectrum at different places, but all of them between these two.
    counts = singular > largest * max(10 / WORST_CONDITION, 10 * getattr(model, "tol", 0))
    is_noise = singular <= largest * min(EPSILON * max(X.shape[1:]) / 4, getattr(model, "tol", 1))
    along = np.where(counts, (right @ y[:, :, None])[:, :, 0] / singular, 0)
    fit = {"coef_": (left @ along[:, :, None])[:, :, 0], "singular_": singular, "rank_": counts.sum(axis=1)}
    return fit, (counts | is_noise).all(axis=1)


def solve(steps: list[Any], X: np.ndarray, y: np.ndarray) -> tuple[list[Fit], np.ndarray]:
    """The fitted attributes of each step, and the groups for which they can be trusted. Changes X and y."""
    *scalers, model = steps
    with np.errstate(all="ignore"):
        low, high = X.min(axis=2), X.max(axis=2)
        size, spread = np.maximum(-low, high), high - low
        is_constant = spread == 0
        is_sure = (size < 1e100).all(axis=1) & (np.abs(y) < 1e100).all(axis=1)  # NaN fails too
        is_sure &= (is_constant | (spread * WORST_CONDITION > np.maximum(size, 1e-8))).all(axis=1)
        X[~is_sure], y[~is_sure], is_constant[~is_sure] = 0, 0, True
        fits = []
        for scaler in scalers:
            fit, X = SCALERS[type(scaler)](scaler, X, is_constant)
            fits.append(fit)
        if model.fit_intercept:
            means, level = X.mean(axis=2), y.mean(axis=1)
            X, y = X - means[:, :, None], y - level[:, None]
        fit, is_stable = (_ridge if type(model) is Ridge else _least_squares)(model, X, y)
        if model.fit_intercept:
            fit["intercept_"] = level - (means * fit["coef_"]).sum(axis=1)
        if type(model) is not Ridge and X.shape[2] > 1:
            # Centring a constant column leaves rounding noise, which least squares would fit.
            centres_exactly = (size % 1 == 0) & (size < 2**30)
            is_sure &= (~is_constant | centres_exactly).all(axis=1) & ~is_constant.all(axis=1)
    return [*fits, fit], is_sure & is_stable
