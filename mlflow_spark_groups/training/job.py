"""What `train` was asked to do, checked before any row is read."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from mlflow_spark_groups import metrics
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack import keys as keyed
from mlflow_spark_groups.pack.columns import Column, as_names, locate
from mlflow_spark_groups.pack.groups import METRIC
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.spark.reach import Source
from mlflow_spark_groups.storage.store import Store
from mlflow_spark_groups.training import estimators

FALLBACK_ROWS = 100_000  # a fallback model fits on at most this many
NO_ROWS = "The data has no rows. Check the filters that made it."


@dataclass(frozen=True)
class Options:
    """The options of `train` that decide what a group's model is."""

    test_size: float | None = None
    refit: bool = False
    gate: str | None = None
    max_rows: int | None = None
    seed: int = 0
    train_metrics: bool = True

    @property
    def metric_prefix(self) -> str:
        return METRIC + ("" if self.test_size else "train_")


@dataclass(frozen=True)
class Job:
    spec: Spec  # without outputs and classes, which the models decide
    columns: list[Column]  # all that a fit reads: keys, then features, targets, the weight and the order
    order_by: list[str]
    weight: str | None
    candidates: Mapping[str | None, Any]  # a lone estimator has the name None
    functions: Mapping[str, Callable[..., Any]]
    options: Options
    gate: metrics.Gate | None
    max_failed: float
    fallback: bool
    fallback_rows: int = field(default_factory=lambda: FALLBACK_ROWS)
    progress: bool = True
    user_code: bytes | None = None
    store: Store | None = None
    digest: int = 0  # of all that is not rows and changes a model
    base: Source | None = None
    allow_fewer_rows: bool = False
    # Rows of the base's table that stay as they are.
    frozen: frozenset[int] = frozenset()

    @property
    def settings(self) -> dict[str, Any]:
        return self.spec.settings | dict(self.functions)

    @property
    def fits_on_jvm(self) -> bool:
        return any(map(estimators.is_spark_ml, self.candidates.values()))

    def label(self, level: int) -> str:
        return "Fitting groups" if level == len(self.spec.keys) else f"Fitting fallback level {level}"

    def max_rows(self, level: int) -> int | None:
        if level == len(self.spec.keys):
            return self.options.max_rows
        return min(self.options.max_rows or self.fallback_rows, self.fallback_rows)


@dataclass(frozen=True)
class Roles:
    """Which column is what."""

    keys: list[str]
    targets: list[str]
    features: list[str]
    order_by: list[str]
    weight: list[str]

    @classmethod
    def assign(
        cls, present: list[Any], group_by: Any, target: Any, features: Any, order_by: Any, weight: Any
    ) -> Roles:
        keys, targets = as_names("group_by", group_by), as_names("target", target)
        order, weights = as_names("order_by", order_by), as_names("weight", weight)
        taken = [*keys, *targets, *order, *weights]
        locate(taken, present)
        if features is None:
            features = list(dict.fromkeys(name for name in present if name not in taken))
        roles = cls(keys, targets, as_names("features", features), order, weights)
        locate(roles.features, present)
        if len(weights) > 1:
            raise InputError(f"weight is {weight!r}. Name one column.")
        if clash := [name for name in targets if name in keys or name in roles.features]:
            raise InputError(
                f"Column {clash[0]!r} is the target, so it cannot be a key or a feature too. Remove it there."
            )
        return roles

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys([*self.keys, *self.features, *self.targets, *self.weight, *self.order_by]))


def plan(
    schema: pa.Schema,
    loose: set[str],
    roles: Roles,
    estimator: Any,
    options: Options,
    calling: Spec,
    functions: Mapping[str, Callable[..., Any]],
    max_failed: float,
    fallback: bool,
) -> Job:
    """``calling`` is a spec without columns; ``loose`` names the columns in pandas' own dtypes."""
    _check_numbers(options, max_failed)
    described = {name: Column.of(name, schema.field(name).type, name in loose) for name in roles.used}
    keys = [keyed.key_column(name, schema.field(name).type, name in loose) for name in roles.keys]
    candidates = estimators.prepare(estimator, options.seed, roles.features, bool(roles.weight))
    takes_rows = all(estimators.is_function(candidate) for candidate in candidates.values())
    for role, listed in (("target", roles.targets), ("features", roles.features)):
        if not listed and not takes_rows:
            raise InputError(f"{role} is empty, and an estimator needs it. Name at least one column.")
    if (options.gate is not None or len(candidates) > 1) and not (options.test_size and roles.targets):
        what = "A choice among candidates" if options.gate is None else "A gate"
        raise InputError(f"{what} is judged on held-out rows. Pass a target and test_size, such as 0.2.")
    metric_names = estimators.metric_names(candidates)
    gate = None if options.gate is None else metrics.Gate.parse(options.gate, metric_names)
    has_predict = "predict" in functions
    spec = replace(
        calling,
        keys=keys,
        features=[described[name] for name in roles.features],
        targets=roles.targets,
        order_by=[described[name] for name in roles.order_by if has_predict],
    )
    weight = roles.weight[0] if roles.weight else None
    job = Job(
        spec,
        list(described.values()),
        roles.order_by,
        weight,
        candidates,
        functions,
        options,
        gate,
        max_failed,
        fallback,
    )
    parts = (candidates, functions, options, roles, spec.method, spec.settings, spec.scoring_only)
    return replace(job, digest=estimators.digest(parts))


def _check_numbers(options: Options, max_failed: float) -> None:
    def check(name: str, value: Any, kind: type, test: Callable[[Any], bool], wanted: str) -> None:
        if isinstance(value, bool) or not isinstance(value, kind) or not test(value):
            raise InputError(f"{name} is {value!r}. Give {wanted}.")

    check("max_failed", max_failed, numbers.Real, lambda share: 0 <= share <= 1, "a share from 0 to 1")
    check(
        "seed",
        options.seed,
        numbers.Integral,
        lambda seed: 0 <= seed < 2**32,
        "an integer from 0 to 2**32 - 1",
    )
    if options.test_size is not None:
        check(
            "test_size",
            options.test_size,
            numbers.Real,
            lambda share: 0 < share < 1,
            "a share between 0 and 1",
        )
    if options.max_rows is not None:
        check("max_rows", options.max_rows, numbers.Integral, lambda rows: rows > 0, "a positive integer")
