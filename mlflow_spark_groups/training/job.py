"""What `train` was asked to do, checked before any row is read."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import pyarrow as pa

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import Column, names
from mlflow_spark_groups.columns.names import as_names, locate
from mlflow_spark_groups.engines.spark.pack_copies import Source
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.evaluation import metrics
from mlflow_spark_groups.pack.groups_table import METRIC
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.storage.store import Store
from mlflow_spark_groups.training import estimators
from mlflow_spark_groups.training.array_features import pick_parts, takes_cells
from mlflow_spark_groups.training.fingerprints import digest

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
    binary: bool = False  # whether every label in the data is 0 or 1
    withdrawn: frozenset[tuple[str | None, str]] = frozenset()  # a candidate, and what failed its check
    digest: int = 0  # of all that is not rows and changes a model
    base: Source | None = None
    base_differs: str | None = (
        None  # how this job would call the base's models otherwise, so that none can stay
    )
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
        cls,
        present: list[Any],
        group_by: Any,
        target: Any,
        features: Any,
        order_by: Any,
        weight: Any,
        ignore_case: bool = False,
    ) -> Roles:
        keys, targets = as_names("group_by", group_by), as_names("target", target)
        order, weights = as_names("order_by", order_by), as_names("weight", weight)
        taken = [*keys, *targets, *order, *weights]
        fold = str.lower if ignore_case else str
        if features is None:
            used = locate(taken, present, ignore_case)
            features = list(dict.fromkeys(name for i, name in enumerate(present) if i not in used))
        roles = cls(keys, targets, as_names("features", features), order, weights)
        locate(roles.used, present, ignore_case)
        if len(weights) > 1:
            raise InputError(f"weight is {weight!r}. Name one column.")
        if clash := [name for name in targets if fold(name) in map(fold, [*keys, *roles.features])]:
            raise InputError(
                f"Column {clash[0]!r} is the target, so it cannot be a key or a feature too. Remove it there."
            )
        return roles

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys([*self.keys, *self.features, *self.targets, *self.weight, *self.order_by]))


def plan(
    schema: pa.Schema,
    dtypes: Mapping[str, Any],
    roles: Roles,
    estimator: Any,
    options: Options,
    calling: Spec,
    functions: Mapping[str, Callable[..., Any]],
    max_failed: float,
    fallback: bool,
) -> Job:
    """``calling`` is a spec without columns; ``dtypes`` are those of a pandas frame."""
    _check_numbers(options, max_failed)
    keys = [keyed.key_column(name, schema.field(name).type, dtypes.get(name)) for name in roles.keys]
    described = {name: Column.of(name, schema.field(name).type, dtypes.get(name)) for name in roles.used}
    described |= {key.name: key for key in keys if key.name not in roles.features}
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
    spec = replace(
        calling,
        keys=keys,
        features=[described[name] for name in roles.features],
        targets=roles.targets,
        order_by=[described[name] for name in roles.order_by],
        functions_digest=digest(functions) if functions else None,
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
    forms = [
        (
            column.form,
            None if column.categories_dtype is None else column.categories_dtype.categories.tolist(),
        )
        for column in job.columns
    ]
    parts = (candidates, functions, options, roles, forms, spec.method, spec.settings, spec.scoring_only)
    return replace(job, digest=digest(parts))


def with_arrays_spread(data: Any, driver: ModuleType, job: Job) -> Job:
    """Spread the array features that no code of the user's reads, at the length that the rows show."""
    candidates, columns = job.candidates.values(), {column.name: column for column in job.columns}
    for column in job.spec.features:
        if column.type == "array" and not any(
            estimators.is_function(candidate) or takes_cells(candidate, column.name)
            for candidate in candidates
        ):
            if not (width := driver.array_length(data, column.name)):
                raise InputError(f"The feature {column.name!r} is null or empty. Fill it, or leave it out.")
            column = columns[column.name] = replace(column, width=width, spread=True)
            if clash := columns.keys() & names(column.parts):
                raise InputError(
                    f"The elements of {column.name!r} would replace the column {min(clash)!r}. Rename one of them."
                )
            for candidate in candidates:
                pick_parts(candidate, column)
    spec = replace(job.spec, features=[columns[column.name] for column in job.spec.features])
    return replace(job, spec=spec, columns=list(columns.values()))


def with_label_kind(data: Any, driver: ModuleType, job: Job) -> Job:
    """Decide once, for all groups, whether F1 is that of class 1 or a macro average."""
    targets, options = job.spec.targets, job.options
    may_classify = any(estimators.classifies(candidate) is not False for candidate in job.candidates.values())
    if len(targets) != 1 or not may_classify or not (options.test_size or options.train_metrics):
        return job
    return replace(job, binary=driver.is_binary(data, targets[0]))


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
