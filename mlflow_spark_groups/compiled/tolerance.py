"""How closely every way of scoring must agree with a model's own ``predict``."""

from __future__ import annotations

import numpy as np

DOUBLE_TOLERANCE, SINGLE_TOLERANCE = 1e-9, 1e-5  # of the scale of the predictions, in float64 and float32


def scale_of(predictions: np.ndarray) -> float:
    return float(np.abs(predictions[np.isfinite(predictions)]).max(initial=0))


def close(
    found: np.ndarray, expected: np.ndarray, *, single: bool = False, scale: float | None = None
) -> np.ndarray:
    """For each number, whether it is within the tolerance. ``single`` says that float32 had a part in it."""
    share = SINGLE_TOLERANCE if single or expected.dtype == np.float32 else DOUBLE_TOLERANCE
    tolerance = share * (scale_of(expected) if scale is None else scale)
    return np.isclose(found, expected, rtol=0, atol=tolerance, equal_nan=True)
