"""Conformal prediction intervals: a half width for each model, from held-out residuals."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

LEFT_OUT = 5  # one residual in this many tests the widths that the others give


def fewest_residuals(coverage: float) -> int:
    """Fewer cannot promise this coverage, even with their largest."""
    return math.ceil(round(coverage / (1 - coverage), 9))


def half_widths(
    residuals: np.ndarray,
    owners: np.ndarray,
    families: Sequence[np.ndarray],
    rows: np.ndarray,
    coverage: float,
) -> np.ndarray:
    """For each model, or NaN for all if there are too few residuals.

    Parameters
    ----------
    residuals, owners
        Absolute errors, and the model that made each.
    families
        For each step up the key, the nearest first, a number per model that those under one prefix share.
    rows
        That each model was fitted on. Models of few rows err more, so they borrow from others of their size.
    """
    order = np.argsort(residuals)
    residuals, owners, widths = residuals[order], owners[order], np.full(len(rows), np.nan)
    fewest = fewest_residuals(coverage)
    for pool in _pools(families, rows):
        if not (is_open := np.isnan(widths)).any():
            return widths
        # With twice the fewest, a width does not rest on the largest residual alone.
        widths[is_open] = _quantiles(residuals, owners, pool, coverage, 2 * fewest + 1)[is_open]
    everyone = np.zeros(len(rows), np.int64)
    return np.where(np.isnan(widths), _quantiles(residuals, owners, everyone, coverage, fewest), widths)


def left_out_coverage(
    residuals: np.ndarray,
    owners: np.ndarray,
    families: Sequence[np.ndarray],
    rows: np.ndarray,
    coverage: float,
) -> float:
    """The share of some residuals that fall within widths which were found without them."""
    is_test = np.arange(len(residuals)) % LEFT_OUT == 0
    widths = half_widths(residuals[~is_test], owners[~is_test], families, rows, coverage)[owners[is_test]]
    return math.nan if np.isnan(widths).all() else float(np.mean(residuals[is_test] <= widths))


def half_widths_by_step(residuals: np.ndarray, steps: np.ndarray, coverage: float) -> np.ndarray:
    """For one series' steps 1, 2... up to the last that was tested; none if there are too few residuals.

    A step that has too few of its own takes in those of the nearest steps.
    """
    if len(residuals) < (fewest := fewest_residuals(coverage)):
        return np.zeros(0)
    order, widths = np.argsort(residuals), np.empty(steps.max())
    for step in range(1, len(widths) + 1):
        distances = np.abs(steps[order] - step)
        near = residuals[order][distances <= np.partition(distances, fewest - 1)[fewest - 1]]
        one_pool = np.zeros(len(near), np.int64)
        widths[step - 1] = _quantiles(near, one_pool, one_pool[:1], coverage, fewest)[0]
    return widths


def _pools(families: Sequence[np.ndarray], rows: np.ndarray) -> Iterator[np.ndarray]:
    """Ever wider sets of models, as a number for each model."""
    yield np.arange(len(rows))
    size_class = (2 * np.log2(np.maximum(rows, 1))).astype(np.int64)  # each spans a factor of 1.4
    for family in families:
        yield pd.factorize(family * 128 + size_class)[0]
    for shift in range(7):
        yield size_class >> shift


def _quantiles(
    residuals: np.ndarray, owners: np.ndarray, pool: np.ndarray, coverage: float, fewest: int
) -> np.ndarray:
    """For each model, the conformal quantile of its pool's residuals, which come in rising order."""
    counts = np.bincount(pool[owners], minlength=pool.max() + 1)
    by_pool, found = residuals[np.argsort(pool[owners], kind="stable")], np.full(len(counts), np.nan)
    if (is_enough := counts >= fewest).any():
        # A new residual is below the i-th of n with the chance i / (n + 1). Rounding i up would cover too much.
        place = np.cumsum(counts) - counts + np.maximum((counts + 1) * coverage - 1, 0)
        found[is_enough] = np.interp(place[is_enough].round(6), np.arange(len(by_pool)), by_pool)
    return found[pool]
