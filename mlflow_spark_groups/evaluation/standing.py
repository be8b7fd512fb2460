"""How the groups' own models compare with their parents, on the groups' held-out rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.evaluation.metrics import loss
from mlflow_spark_groups.pack.groups_table import METRIC

PARENT, GLOBAL, POOLED, NAIVE = "parent_", "global_", "pooled_", "naive_"  # before a metric's name


class Standing(NamedTuple):
    """Each figure is a mean of the groups' metrics, in which a group counts by its held-out rows."""

    metric: str
    own: float
    parent: float
    global_model: float
    pooled: float | None
    groups: int  # that were measured both ways
    worse: int  # of those, the groups whose own model lost to its parent

    @classmethod
    def of(cls, groups: pa.Table, key_count: int, metric: str) -> Standing | None:
        """None if no group was measured against its parent."""
        columns = [METRIC + kind + metric for kind in ("", PARENT, GLOBAL)]
        if not set(columns) <= set(groups.column_names):  # merged groups may have had another `select`
            return None
        own, parent, top = (groups[name].to_numpy() for name in columns)
        counted = (groups["level"].to_numpy() == key_count) & np.isfinite(own + parent + top)
        if not counted.any():
            return None
        rows, power = groups["test_rows"].filter(counted).to_numpy(), 2 if metric == "rmse" else 1

        def mean(values: np.ndarray) -> float:
            return float(np.average(values[counted] ** power, weights=rows) ** (1 / power))

        pooled = None
        if METRIC + POOLED + metric in groups.column_names:
            blended = groups[METRIC + POOLED + metric].to_numpy()
            pooled = mean(np.where(np.isnan(blended), own, blended))  # a merged group may not be pooled
        worse = loss(metric, own[counted]) > loss(metric, parent[counted])
        return cls(metric, mean(own), mean(parent), mean(top), pooled, len(rows), int(worse.sum()))

    @property
    def loses(self) -> bool:
        """Whether the parents, or one global model, would have done better than the own models."""
        own, *others = loss(self.metric, np.array([self.own, self.parent, self.global_model]))
        return bool(own > min(others))
