"""The learner for a Spark ML estimator. The whole cluster fits each group, so none has to fit in a worker."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import pandas as pd
from pyspark.ml import Estimator
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from mlflow_spark_groups.engines.spark.shipping import plain_errors
from mlflow_spark_groups.evaluation.metrics import Predictions
from mlflow_spark_groups.frameworks.sparkml.fitting import TRUTH, WEIGHT, Recipe
from mlflow_spark_groups.training.encoder import Encoder
from mlflow_spark_groups.training.failures import describe_error
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners.protocol import Fit, Fitted
from mlflow_spark_groups.training.rows import Fold

PARTITION_ROWS = 50_000  # a fit depends on its partitions, so they follow the rows and not the cluster
MOST_PARTITIONS = 4096
MEASURED_ROWS = 2_000_000
_PLACE, _ROW_BITS = "__place", 33  # Spark numbers rows as partition << 33 | row
_SAMPLE, _SPLIT = 1, 2  # seeds of the two draws


@dataclass
class ClusterRows:
    """One group's rows as a Spark DataFrame. What it caches is dropped when ``caches`` closes."""

    job: Job
    df: DataFrame
    sizes: np.ndarray  # of the one group
    caches: ExitStack

    def select(self, groups: np.ndarray) -> ClusterRows:
        return self

    def folds(self) -> list[Fold[ClusterRows]]:
        split, folds, earlier, later = self.job.split, list[Fold[ClusterRows]](), self, list[DataFrame]()
        order, only = self._order(0 if split.is_ordered else _SPLIT), np.zeros(1, np.int64)
        for size in filter(None, split.held_sizes(self.sizes)[::-1, 0]):
            if size < earlier.sizes[0]:
                earlier, held = earlier._cut(order, earlier.sizes[0] - size)
            else:
                earlier, held = earlier._none(), earlier
            others = replace(self, df=reduce(type(self.df).union, later, earlier.df), sizes=self.sizes - size)
            folds.insert(0, Fold(only, earlier if split.is_ordered else others, held))
            later.append(held.df)
        return folds or [Fold(only, self, self._none())]

    def _none(self) -> ClusterRows:
        return replace(self, df=self.df.limit(0), sizes=np.array([0]))

    def sample(self, most: int | None) -> ClusterRows:
        return self._cut(self._order(_SAMPLE), most)[0] if most and self.sizes[0] > most else self

    @cached_property
    def arranged(self) -> DataFrame:
        """The rows in partitions and an order that depend only on their values, so that reruns agree."""
        count, order = min(math.ceil(self.sizes[0] / PARTITION_ROWS), MOST_PARTITIONS), self._order()
        return self._cached(self.df.repartition(count, order[-1]).sortWithinPartitions(*order))

    def _cached(self, df: DataFrame) -> DataFrame:
        self.caches.callback(df.persist().unpersist)
        return df

    def _order(self, draw: int = 0) -> list[Column]:
        """The order that `train` promises, or a seeded shuffle."""
        values = [part for name in self.df.columns for part in (F.col(name), F.isnull(name))]
        ordering = [] if draw else [F.col(f"__order{i}") for i in range(len(self.job.spec.order_by))]
        return [*ordering, F.xxhash64(F.lit(draw), F.lit(self.job.options.seed), *values)]

    def _cut(self, order: list[Column], first: int) -> tuple[ClusterRows, ClusterRows]:
        """The first rows in an order and the rest, without bringing them into one partition."""
        ranked = self._cached(self.df.orderBy(*order).withColumn(_PLACE, F.monotonically_increasing_id()))
        partitions, sizes = zip(
            *sorted(ranked.groupBy(F.shiftright(_PLACE, _ROW_BITS)).count().collect()), strict=True
        )
        ends = np.cumsum(sizes)
        at = int(np.searchsorted(ends, first))
        is_first = F.col(_PLACE) < (partitions[at] << _ROW_BITS) + int(first - ends[at] + sizes[at])
        before, after = (ranked.where(side).drop(_PLACE) for side in (is_first, ~is_first))
        return replace(self, df=before, sizes=np.array([first])), replace(
            self, df=after, sizes=self.sizes - first
        )


class SparkMLLearner:
    def __init__(self, estimator: Estimator, job: Job, encoder: Encoder) -> None:
        self.encoder = encoder
        self.recipe = Recipe(
            estimator, job.spec.features, job.spec.targets[0], bool(job.weight), job.options.seed
        )

    def fit(self, rows: ClusterRows) -> Fitted:
        try:
            with plain_errors():
                fit = self.recipe.fit(rows.arranged)
            self.encoder.learn(fit.bundle, entry := self.encoder.encode(fit.bundle), list)
        except Exception as error:
            return Fitted.of([Fit(error=describe_error(error))])
        return Fitted.of([Fit(entry, fit, params=fit.params)])

    def predict(self, fitted: Fitted, rows: ClusterRows) -> Predictions | None:
        (fit,), classify = fitted.models, self.recipe.classifies
        if fit is None:
            return None
        try:
            with plain_errors():
                scored: pd.DataFrame = self.recipe.predict(fit, rows.sample(MEASURED_ROWS).df).toPandas()
        except Exception as error:
            return Predictions(
                np.zeros(0), np.zeros(0), classify, np.array([0]), None, {0: describe_error(error)}
            )
        predicted = scored.iloc[:, -1].to_numpy()
        predicted = fit.bundle.classes_[predicted.astype(np.intp)] if classify else predicted
        weights = scored[WEIGHT].to_numpy(np.float64) if WEIGHT in scored else None
        return Predictions(scored[TRUTH].to_numpy(), predicted, classify, np.array([len(scored)]), weights)
