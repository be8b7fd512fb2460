"""Whether a model's prediction for a row depends on the rows beside it, found by trying it on a whole group."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from enum import IntEnum

import numpy as np
import pandas as pd

from mlflow_spark_groups.errors import UnusableModelError

Answers = Mapping[str, np.ndarray]
ROUNDING = (
    1e-6  # of the predictions' scale: what another batch size may change; a thousand times more in float32
)
NETWORK_ROWS = 16  # a network mixes all the rows of a batch or none, and each row is costly


class Dependence(IntEnum):
    NONE = 0
    ROWS = 1  # on which rows come with it, such as a share of the group's total
    ORDER = 2  # on their order too, as a forecast or a lag does


def dependence_of(
    predict: Callable[[pd.DataFrame], Answers], rows: pd.DataFrame, answers: Answers, has_order: bool
) -> Dependence:
    """Compare ``answers``, for all of ``rows``, with those for the same rows split in two, and shuffled.

    Raises if the model gives the right predictions in an order of its own, and ``has_order`` cannot explain it.
    """
    if len(rows) < 2:
        return Dependence.NONE

    def in_calls(*calls: np.ndarray) -> Answers | None:
        try:
            results = [predict(rows.take(call).reset_index(drop=True)) for call in calls]
        except Exception:  # it needs the rows that it was not given
            return None
        back = np.argsort(np.concatenate(calls))
        return {name: np.concatenate([result[name] for result in results])[back] for name in answers}

    shuffle = np.random.default_rng(0).permutation(len(rows))
    shuffle = shuffle[::-1] if shuffle[0] == 0 else shuffle
    # A random third, and the rest, so that no lag or season lines up with the split.
    split = in_calls(*map(np.sort, np.split(shuffle, [(len(rows) + 2) // 3])))
    if _agree(in_calls(shuffle), answers):
        return Dependence.NONE if _agree(split, answers) else Dependence.ROWS
    if not _agree(in_calls(np.arange(len(rows))), answers):  # it draws at random, which hides any order
        return Dependence.ROWS
    if _agree(split, answers, in_any_order=True) and not (has_order and _agree(split, answers)):
        raise UnusableModelError(
            "The model returns its predictions in another order than its rows, so they would land on the wrong "
            "rows. Keep the rows' order, return a Series with the rows' index, or pass the order as order_by."
        )
    return Dependence.ORDER


def _agree(found: Answers | None, expected: Answers, in_any_order: bool = False) -> bool:
    if found is None:
        return False
    for name, theirs in expected.items():
        ours = found[name]
        if theirs.dtype.kind != "f" or ours.dtype.kind != "f":
            ours, theirs = ours.astype(str), theirs.astype(str)
        if in_any_order:
            ours, theirs = np.sort(ours, axis=0), np.sort(theirs, axis=0)
        if theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) * (1000 if theirs.itemsize < 8 else 1)
            same = ours.shape == theirs.shape and np.allclose(
                ours, theirs, 0, ROUNDING * scale, equal_nan=True
            )
        else:
            same = np.array_equal(ours, theirs)
        if not same:
            return False
    return True


def later_rows(rows: pd.DataFrame, order_by: str) -> pd.DataFrame | None:
    """As many rows again, for the periods that follow, or None if the order's steps cannot be continued."""
    periods = rows[order_by]
    is_date = pd.api.types.infer_dtype(periods) == "date"
    periods = pd.to_datetime(periods) if is_date else periods
    known = periods.dropna().drop_duplicates()
    if periods.dtype.kind not in "iufM" or len(known) < (2 if periods.dtype.kind == "M" else 1):
        return None
    step = known.diff().min() if len(known) > 1 else 1
    if periods.dtype.kind == "M":
        with warnings.catch_warnings(
            action="ignore"
        ):  # it will return an offset, which does as well as a name
            step = (pd.infer_freq(known) if len(known) > 2 else None) or step
        later = pd.date_range(known.max(), periods=len(rows) + 1, freq=step)[1:]
    else:
        later = known.max() + step * np.arange(1, len(rows) + 1)
    return rows.assign(**{order_by: later.date if is_date else later.astype(periods.dtype)})
