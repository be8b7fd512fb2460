"""How far a model's prediction is pulled towards its parent's."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

STRENGTHS = (
    0.0,
    *2.0 ** np.arange(-1, 14, 0.5),
    *2.0 ** np.arange(14, 31, 2),
)  # the values of k that are tried


def own_weight(rows: np.ndarray, strength: float) -> np.ndarray:
    """For models that were fitted on this many rows. A parent counts as ``strength`` more of them."""
    return rows / (rows + strength)


def blend(own: np.ndarray, parent: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of two (rows, values) arrays. Where one has NaN, the other stands alone."""
    mixed = parent + weights[:, None] * (own - parent)
    return np.where(np.isnan(own), parent, np.where(np.isnan(parent), own, mixed))


def best_strength(
    own: np.ndarray, parent: np.ndarray, rows: np.ndarray, loss_of: Callable[[np.ndarray], float]
) -> float:
    """The k whose blend has the least loss, and of equal ones the smallest."""
    gap = own - parent
    losses = [loss_of(parent + own_weight(rows, strength)[:, None] * gap) for strength in STRENGTHS]
    return float(STRENGTHS[np.nan_to_num(losses, nan=np.inf).argmin()])
