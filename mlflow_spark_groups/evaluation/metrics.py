"""Metrics of many groups at once, and gates on them."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mlflow_spark_groups.errors import InputError

REGRESSION = ("r2", "rmse", "mae")
CLASSIFICATION = ("accuracy", "f1", "precision", "recall")
LOWER_IS_BETTER = ("rmse", "mae")
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(r"\s*(\w+)\s*(>=|<=|>|<)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*")


def names_for(classifies: bool | None) -> tuple[str, ...]:
    """The metrics of classifiers, of regressors or, if that is not known yet, of both."""
    return REGRESSION * (classifies is not True) + CLASSIFICATION * (classifies is not False)


def measure(
    truth: np.ndarray,
    predicted: np.ndarray,
    classify: bool,
    sizes: Sequence[int] | np.ndarray | None = None,
    weights: np.ndarray | None = None,
    binary: bool | None = None,
) -> dict[str, np.ndarray]:
    """One value per group for each metric, as scikit-learn defines it. Groups are runs of ``sizes`` rows.

    Several targets are averaged. Precision, recall and F1 are those of the class 1 (or True) if ``binary``,
    and macro averages otherwise. By default that is whether all of ``truth`` is 0 or 1. A group without rows
    gets NaN.
    """
    sizes = np.asarray([len(truth)] if sizes is None else sizes)
    group = np.repeat(np.arange(len(sizes)), sizes)
    weights = np.ones(len(truth)) if weights is None else weights
    with np.errstate(all="ignore"):
        if classify:
            binary = set(pd.unique(truth).tolist()) <= {0, 1} if binary is None else binary
            return _classification(truth, predicted, group, len(sizes), weights, binary)
        shape = (len(truth), truth.shape[1] if truth.ndim > 1 else 1)
        pairs = zip(truth.reshape(shape).T, predicted.reshape(shape).T, strict=True)
        scores = [_regression(y.astype(float), p.astype(float), group, sizes, weights) for y, p in pairs]
    return dict(zip(REGRESSION, np.mean(scores, axis=0), strict=True))


def _regression(
    truth: np.ndarray, predicted: np.ndarray, group: np.ndarray, sizes: np.ndarray, weights: np.ndarray
) -> list[np.ndarray]:
    total = np.bincount(group, weights, len(sizes))

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(group, weights * values, len(sizes)) / total

    # A constant target then has no variance at all.
    shifted = truth - truth[(np.cumsum(sizes) - sizes)[group]]
    error = mean((truth - predicted) ** 2)
    variance = mean((shifted - mean(shifted)[group]) ** 2)
    r2 = np.where(variance > 0, 1 - error / variance, error == 0)
    return [
        np.where((sizes < 2) | np.isnan(error), np.nan, r2),
        np.sqrt(error),
        mean(np.abs(truth - predicted)),
    ]


def _classification(
    truth: np.ndarray, predicted: np.ndarray, group: np.ndarray, count: int, weights: np.ndarray, binary: bool
) -> dict[str, np.ndarray]:
    both = (
        [truth, predicted]
        if truth.dtype == predicted.dtype
        else [truth.astype(object), predicted.astype(object)]
    )
    codes, labels = pd.factorize(np.concatenate(both), use_na_sentinel=False)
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
    return dict(zip(CLASSIFICATION, scores, strict=True))


def merit(scores: Mapping[str, np.ndarray]) -> np.ndarray:
    """What candidates are ranked by, per group: a low RMSE, or else a high accuracy. NaN ranks last."""
    return np.nan_to_num(-scores["rmse"] if "rmse" in scores else scores.get("accuracy", np.nan), nan=-1e300)


@dataclass(frozen=True)
class Gate:
    """Conditions on metrics that must all hold, such as ``"r2 > 0.75 and mae <= 3"``."""

    text: str
    conditions: tuple[tuple[str, str, float], ...]

    @classmethod
    def parse(cls, text: Any, metrics: Sequence[str]) -> Gate:
        conditions = []
        for part in re.split(r"\band\b", str(text).lower()):
            match = _CONDITION.fullmatch(part)
            if not match or match[1] not in metrics:
                raise InputError(
                    f"The gate {text!r} is not a condition on this model's metrics. Compare one of "
                    f"{', '.join(metrics)} with a number, as in '{metrics[0]} > 0.75'; join several with 'and'."
                )
            conditions.append((match[1], match[2], float(match[3])))
        return cls(text, tuple(conditions))

    def passes(self, scores: Mapping[str, Any]) -> np.ndarray:
        """Per group. A metric that is NaN or absent misses."""
        outcomes = [
            _COMPARISONS[sign](scores.get(name, np.nan), bound) for name, sign, bound in self.conditions
        ]
        return np.all(np.broadcast_arrays(*outcomes), axis=0)

    def reason(self, scores: Mapping[str, np.ndarray], group: int = 0) -> str:
        return f"Missed the gate {self.text}: {self.figures(scores, group)}"

    def figures(self, scores: Mapping[str, np.ndarray], group: int = 0) -> str:
        named = dict.fromkeys(name for name, _, _ in self.conditions)
        return ", ".join(
            f"{name} is {scores[name][group] if name in scores else np.nan:.4g}" for name in named
        )
