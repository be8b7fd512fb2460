"""The built-in metrics, for many groups at once. ``group`` gives each row's group, below ``count``, in any order.

Most metrics come from totals, in three steps: `terms` gives each row's share, `add_up` sums them by group, and
`finish` gives the values. Totals can be added up again, so executors sum the rows that they hold, and the driver
sums their totals by group and overall.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np
import pandas as pd

Totals = dict[str, np.ndarray]  # each has a row per row or group, and a column per target or one for all
OF_LABELS = ("accuracy", "f1", "precision", "recall")
_EPSILON = np.finfo(float).eps  # where scikit-learn clips too


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """No error is 0 on any scale. Any other error on a scale of 0 is undefined."""
    return np.where(below == 0, np.where(above == 0, 0.0, np.nan), above / below)


# What each metric averages, from the error, the truth and the scale of a series.
_TERMS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]] = {
    "rmse": lambda error, truth, scale: error**2,
    "mae": lambda error, truth, scale: abs(error),
    "mape": lambda error, truth, scale: abs(error) / np.maximum(abs(truth), _EPSILON),
    "smape": lambda error, truth, scale: _ratio(2 * abs(error), abs(truth) + abs(truth + error)),
    "bias": lambda error, truth, scale: error,
    "mase": lambda error, truth, scale: _ratio(abs(error), scale),
}
_TOTAL_OF = {"r2": "rmse", "wape": "mae"}  # these divide another metric's total by something else
_OF_TOTALS = (*_TERMS, *_TOTAL_OF, "log_loss")


def _total(name: str) -> str:
    return _TOTAL_OF.get(name, name)


@np.errstate(all="ignore")
def terms(
    names: Collection[str],
    truth: np.ndarray,
    predicted: np.ndarray,
    weights: np.ndarray,
    scales: np.ndarray | None = None,
) -> Totals:
    """Each row's share of the totals behind the regression metrics among ``names``."""
    shape = (len(truth), truth.shape[1] if truth.ndim > 1 else 1)
    truth, weight = np.asarray(truth, float).reshape(shape), weights[:, None]
    error = np.asarray(predicted, float).reshape(shape) - truth
    scale = np.array(np.nan) if scales is None else scales[:, None]
    wanted = set(map(_total, names))
    totals = {name: term(error, truth, scale) for name, term in _TERMS.items() if name in wanted}
    if "wape" in names:
        totals["volume"] = abs(truth)
    if (weights != 1).any():
        totals = {name: weight * values for name, values in totals.items()}
    return totals | {"weight": weight} | ({"centre": truth} if "r2" in names else {})


def log_loss_terms(
    truth: np.ndarray, probabilities: np.ndarray, classes: Sequence[object], weights: np.ndarray
) -> Totals:
    """A label that the model does not know has probability 0."""
    column = _columns(truth, classes)
    given = np.where(column < 0, 0, probabilities[np.arange(len(truth)), column]).astype(float)
    surprise = -np.log(np.clip(given, _EPSILON, 1 - _EPSILON))
    return {"log_loss": (weights * surprise)[:, None], "weight": weights[:, None]}


@np.errstate(all="ignore")
def add_up(totals: Totals, group: np.ndarray, count: int) -> Totals:
    def summed(values: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(group, column, count) for column in values.T]).astype(float)

    result = {name: summed(values) for name, values in totals.items() if name != "centre"}
    if "centre" in totals:
        # R2 needs the truth's mean ("centre") and its squared deviations ("spread"). They are combined as such,
        # since raw squares lose the variance of large values. Measuring from one of the group's own values leaves
        # a constant with no variance at all.
        centre, weight = totals["centre"], totals["weight"]
        origin, counted = (
            np.zeros((count, centre.shape[1])),
            slice(None) if weight.all() else weight[:, 0] > 0,
        )
        origin[group[counted]] = centre[counted]
        deviation = centre - origin.take(group, axis=0)
        shift = np.where(result["weight"] > 0, summed(weight * deviation) / result["weight"], 0)
        deviation -= shift.take(group, axis=0)
        deviation *= deviation
        deviation *= weight
        result["centre"], result["spread"] = origin + shift, result.get("spread", 0) + summed(deviation)
        if "count" not in totals:  # these are rows
            result["count"] = np.bincount(group, minlength=count)[:, None]
    return result


def finish(names: Collection[str], totals: Totals) -> dict[str, np.ndarray]:
    """Those of the metrics that these totals give: one value per group, averaged over the targets."""
    return {name: _finish(name, totals) for name in names if name in _OF_TOTALS and _total(name) in totals}


@np.errstate(all="ignore")
def _finish(name: str, totals: Totals) -> np.ndarray:
    total, weight = totals[_total(name)], totals["weight"]
    if name == "r2":
        values = np.where(totals["spread"] > 0, 1 - total / totals["spread"], total == 0)
        values = np.where((totals["count"] < 2) | np.isnan(total + totals["spread"]), np.nan, values)
    elif name == "wape":
        values = _ratio(total, totals["volume"])
    else:
        values = np.sqrt(total / weight) if name == "rmse" else total / weight
    return np.where(weight > 0, values, np.nan).mean(axis=1)


@np.errstate(all="ignore")
def of_labels(
    truth: np.ndarray, predicted: np.ndarray, group: np.ndarray, count: int, weights: np.ndarray, binary: bool
) -> dict[str, np.ndarray]:
    """Precision, recall and F1 are those of the class 1 (or True) if ``binary``, and macro averages otherwise.

    Rows that agree in group, truth and prediction may be given as one, with the sum of their weights.
    """
    places: dict[object, int] = {}  # as in Python, 1, 1.0 and True are one label
    sides = []
    for side in (truth, predicted):
        numbers, distinct = pd.factorize(side, use_na_sentinel=False)
        sides.append(
            np.array([places.setdefault(x, len(places)) for x in distinct.tolist()], np.int64)[numbers]
        )
    codes, labels = np.concatenate(sides), list(places)
    # One cell per label that a group has, so that memory does not grow with groups times labels.
    cell_of_row, cells = pd.factorize(np.tile(group, 2) * len(labels) + codes)
    true_cell, predicted_cell = np.split(cell_of_row, 2)
    hits = weights * (true_cell == predicted_cell)
    right = np.bincount(true_cell, hits, len(cells))
    actual, claimed = (np.bincount(cell, weights, len(cells)) for cell in (true_cell, predicted_cell))
    owner, label = np.divmod(cells, max(len(labels), 1))
    counted = np.array([not binary or (name is not pd.NA and name == 1) for name in labels], bool)[label]
    total = np.bincount(group, weights, count)

    def average(denominator: np.ndarray) -> np.ndarray:
        summed = np.bincount(owner, np.nan_to_num(right / denominator) * counted, count)
        return np.where(total > 0, summed / np.maximum(np.bincount(owner, counted, count), 1), np.nan)

    scores = (
        np.bincount(group, hits, count) / total,
        average((actual + claimed) / 2),
        average(claimed),
        average(actual),
    )
    return dict(zip(OF_LABELS, scores, strict=True))


def is_binary(labels: np.ndarray) -> bool:
    return set(pd.unique(labels).tolist()) <= {0, 1}


@np.errstate(all="ignore")
def roc_auc(
    truth: np.ndarray,
    probabilities: np.ndarray,
    classes: Sequence[object],
    group: np.ndarray,
    count: int,
    weights: np.ndarray,
) -> np.ndarray:
    """Each label against the rest, averaged over the labels that a group has. NaN if it has only one."""
    codes, labels = pd.factorize(truth)
    columns = _columns(np.asarray(labels), classes)
    # Of two classes only the second is ranked: near 1, the first one's probabilities round to ties.
    two_classes = len(classes) == 2 and (columns >= 0).all()
    summed, counted = np.zeros(count), np.zeros(count)
    for code in np.flatnonzero(columns == 1) if two_classes else range(len(labels)):
        scores = probabilities[:, columns[code]] if columns[code] >= 0 else np.zeros(len(truth))
        area = _area(codes == code, scores, group, count, weights)
        summed, counted = summed + np.nan_to_num(area), counted + ~np.isnan(area)
    has_gaps = np.bincount(group, np.isnan(probabilities).any(axis=1), count) > 0
    return np.where(has_gaps, np.nan, summed / counted)


def _area(
    positive: np.ndarray, scores: np.ndarray, group: np.ndarray, count: int, weights: np.ndarray
) -> np.ndarray:
    """The chance that a group's positive row scores above a negative one. Ties count half."""
    order = np.lexsort((scores, group))
    positive, scores, group, weights = positive[order], scores[order], group[order], weights[order]
    starts = np.flatnonzero(np.r_[True, (scores[1:] != scores[:-1]) | (group[1:] != group[:-1])])
    positives, negatives = (np.add.reduceat(weights * side, starts) for side in (positive, ~positive))
    owner = group[starts]
    # Summed within each group, so that one group's large weights cannot swallow another's small ones.
    below = pd.Series(negatives).groupby(owner).cumsum().to_numpy() - negatives / 2
    pairs = np.bincount(owner, positives, count) * np.bincount(owner, negatives, count)
    return np.bincount(owner, positives * below, count) / pairs


def _columns(labels: np.ndarray, classes: Sequence[object]) -> np.ndarray:
    """Each label's place among the classes, or -1. As in Python, 1, 1.0 and True are one label."""
    places = {label: place for place, label in enumerate(classes)}
    codes, distinct = pd.factorize(labels, use_na_sentinel=False)
    return np.array([places.get(label, -1) for label in distinct], np.int64)[codes]
