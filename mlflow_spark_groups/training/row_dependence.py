"""Whether a model's prediction for a row depends on the rows beside it, found by trying it on a whole group."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd

from mlflow_spark_groups.compiled.tolerance import scale_of
from mlflow_spark_groups.errors import UnusableModelError
from mlflow_spark_groups.pack.traits import Dependence
from mlflow_spark_groups.scoring.predictor import Answers

Predict = Callable[[pd.DataFrame], Answers]
ROUNDING = (
    1e-6  # of the predictions' scale: what another batch size may change; a thousand times more in float32
)
SINGLE_ROWS = 24  # that are scored one by one, to tell a model that reorders its answers from one with a lag


def dependence_of(
    predict: Predict, rows: pd.DataFrame, answers: Answers, has_order: bool, is_stated: bool
) -> Dependence:
    """Compare ``answers``, for all of ``rows``, with those for the same rows split in two, and shuffled.

    Raises if the model gives the right predictions in another order, unless ``is_stated`` that rows interact.
    """
    if len(rows) < 2:
        return Dependence.POSSIBLE
    every, shuffle = np.arange(len(rows)), np.random.default_rng(0).permutation(len(rows))
    shuffle = shuffle[::-1] if shuffle[0] == 0 else shuffle
    # A random third and the rest, so that no lag or season lines up with the split.
    split = _in_calls(predict, rows, *map(np.sort, np.split(shuffle, [(len(rows) + 2) // 3])))
    if _agree(_in_calls(predict, rows, shuffle), answers):
        if not _agree(split, answers):
            return Dependence.ROWS
        # A step that fills gaps from their neighbours shows only where there are gaps.
        gaps = rows.assign(
            **{name: rows[name].mask(shuffle % 4 == 1) for name in rows.select_dtypes("floating")}
        )
        filled = _in_calls(predict, gaps, every)
        is_filled_in_order = filled is not None and not _agree(
            _in_calls(predict, gaps, shuffle) or filled, filled
        )
        return Dependence.ORDER if is_filled_in_order else Dependence.POSSIBLE
    if not _agree(_in_calls(predict, rows, every), answers):  # it draws at random, which hides any order
        return Dependence.ROWS
    if not is_stated and not (has_order and _agree(split, answers)):
        few = shuffle[:SINGLE_ROWS]
        together, alone = _in_calls(predict, rows, few), _in_calls(predict, rows, *few[:, None])
        if together and _agree(alone, together, in_any_order=True) and not _agree(alone, together):
            raise UnusableModelError(
                "The model returns its predictions in another order than its rows, so they would land on the wrong "
                "rows. Keep the rows' order, or return a Series with the rows' index."
            )
    return Dependence.ORDER


def _in_calls(predict: Predict, rows: pd.DataFrame, *calls: np.ndarray) -> Answers | None:
    """The answers of one call for each list of row numbers, put in the rows' order. None if the model raises."""
    try:
        results = [predict(rows.take(call).reset_index(drop=True)) for call in calls]
        back = np.argsort(np.concatenate(calls))
        return {name: np.concatenate([result[name] for result in results])[back] for name in results[0]}
    except Exception:
        return None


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
            scale = scale_of(theirs) * (1000 if theirs.itemsize < 8 else 1)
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
