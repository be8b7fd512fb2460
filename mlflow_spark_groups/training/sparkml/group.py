"""One group as a Spark DataFrame: its sample, its split, its fits and its metrics."""

from __future__ import annotations

import json
import math
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from pyspark.sql import functions as F

from mlflow_spark_groups.evaluation import metrics
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.frameworks.sparkml.fitting import TRUTH, WEIGHT, Fit, Recipe
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners.estimator import candidate_errors, describe_error
from mlflow_spark_groups.training.rows import FEWEST_PER_SIDE

PARTITION_ROWS = 50_000  # a fit depends on its partitions, so they follow the rows and not the cluster
MOST_PARTITIONS = 4096
MEASURED_ROWS = 2_000_000
_PLACE, _ROW_BITS = "__place", 33  # Spark numbers rows as partition << 33 | row


class Rows(NamedTuple):
    df: Any
    size: int


def recipes_of(job: Job) -> dict[str | None, Recipe]:
    wiring = (job.spec.features, job.spec.targets[0], bool(job.weight), job.options.seed)
    return {name: Recipe(estimator, *wiring) for name, estimator in job.candidates.items()}


class Group:
    """What it caches is dropped when ``caches`` closes."""

    def __init__(self, job: Job, level: int, recipes: dict[str | None, Recipe], caches: ExitStack) -> None:
        self._job, self._level, self._recipes, self._caches = job, level, recipes, caches

    def fit(self, given: Rows) -> tuple[entries.Entry | None, dict[str, Any]]:
        job, options = self._job, self._job.options
        rows = self._sample(given, job.max_rows(self._level) or given.size)
        training, judged = self._split(rows)
        training = self._arranged(training)
        attempts, failures = [], {}
        for name, recipe in self._recipes.items():
            try:
                fit = recipe.fit(training.df)
                attempts.append(
                    (name, fit, self._measure(recipe, fit, judged if options.test_size else training))
                )
            except Exception as error:  # another candidate may do
                failures[name] = error
        if not attempts:
            raise next(iter(failures.values()))
        name, fit, scores = max(attempts, key=lambda attempt: metrics.merit(attempt[2]).item())

        prefix = options.metric_prefix
        facts: dict[str, Any] = {prefix + metric: float(values[0]) for metric, values in scores.items()}
        facts |= {"candidate": name, "sampled": rows.size < given.size, "fit_rows": training.size}
        if job.gate and self._level == len(job.spec.keys) and not job.gate.passes(scores).all():
            return None, facts | {"status": "rejected", "error": job.gate.reason(scores)}
        if options.refit and judged.size:
            fit = self._recipes[name].fit(self._arranged(rows).df)
            facts["fit_rows"] = rows.size
        facts |= {
            "status": "ok",
            "error": candidate_errors({name: describe_error(error) for name, error in failures.items()}),
            "params": fit.params and json.dumps(fit.params, default=repr, sort_keys=True),
        }
        return entries.encode(fit.bundle, job.spec.program_inputs, set()), facts

    def _cached(self, df: Any) -> Any:
        self._caches.callback(df.persist().unpersist)
        return df

    def _order(self, rows: Rows, draw: int | None = None) -> list[Any]:
        """The order that `train` promises, or a seeded shuffle."""
        values = [part for name in rows.df.columns for part in (F.col(name), F.isnull(name))]
        ordering = [] if draw else [F.col(f"__order{i}") for i in range(len(self._job.order_by))]
        return [*ordering, F.xxhash64(F.lit(draw or 0), F.lit(self._job.options.seed), *values)]

    def _arranged(self, rows: Rows) -> Rows:
        count = min(math.ceil(rows.size / PARTITION_ROWS), MOST_PARTITIONS)
        order = self._order(rows)
        return Rows(
            self._cached(rows.df.repartition(count, order[-1]).sortWithinPartitions(order)), rows.size
        )

    def _cut(self, rows: Rows, order: list[Any], first: int) -> tuple[Rows, Rows]:
        """The first rows in an order and the rest, without bringing them into one partition."""
        ranked = self._cached(rows.df.orderBy(order).withColumn(_PLACE, F.monotonically_increasing_id()))
        partitions, sizes = zip(
            *sorted(ranked.groupBy(F.shiftright(_PLACE, _ROW_BITS)).count().collect()), strict=True
        )
        ends = np.cumsum(sizes)
        at = int(np.searchsorted(ends, first))
        is_first = F.col(_PLACE) < (partitions[at] << _ROW_BITS) + first - int(ends[at] - sizes[at])
        before, after = (ranked.where(side).drop(_PLACE) for side in (is_first, ~is_first))
        return Rows(before, first), Rows(after, rows.size - first)

    def _sample(self, rows: Rows, most: int) -> Rows:
        return rows if rows.size <= most else self._cut(rows, self._order(rows, draw=1), most)[0]

    def _split(self, rows: Rows) -> tuple[Rows, Rows]:
        held = math.ceil(round(rows.size * (self._job.options.test_size or 0), 9))
        if min(held, rows.size - held) < FEWEST_PER_SIDE:
            return rows, Rows(rows.df.limit(0), 0)
        return self._cut(rows, self._order(rows, draw=None if self._job.order_by else 2), rows.size - held)

    def _measure(self, recipe: Recipe, fit: Fit, rows: Rows) -> dict[str, np.ndarray]:
        if not (self._job.options.test_size or self._job.options.train_metrics):
            return {}
        scored = recipe.predict(fit, self._sample(rows, MEASURED_ROWS).df).toPandas()
        predicted = scored.iloc[:, -1].to_numpy()
        if recipe.classifies:
            predicted = fit.bundle.classes_[predicted.astype(np.intp)]
        weights = scored[WEIGHT].to_numpy(np.float64) if WEIGHT in scored else None
        return metrics.measure(
            scored[TRUTH].to_numpy(), predicted, recipe.classifies, weights=weights, binary=self._job.binary
        )
