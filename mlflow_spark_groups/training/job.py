"""What `train` was asked to do, checked before any model is fitted."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import pandas as pd

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import Column, names
from mlflow_spark_groups.columns.names import as_names, locate
from mlflow_spark_groups.engines.engine import Engine
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.evaluation import metrics
from mlflow_spark_groups.pack.groups_table import METRIC
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.scoring.calling import Calling
from mlflow_spark_groups.training import array_expansion, estimators
from mlflow_spark_groups.training.fingerprints import digest

FALLBACK_ROWS = 100_000  # a fallback model fits on at most this many
# For each numeric option: its type, its range, and those in words.
_NUMBERS: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_failed": (numbers.Real, lambda share: 0 <= share <= 1, "a share from 0 to 1"),
    "seed": (numbers.Integral, lambda seed: 0 <= seed < 2**32, "an integer from 0 to 2**32 - 1"),
    "test_size": (numbers.Real, lambda share: 0 < share < 1, "a share between 0 and 1"),
    "max_rows": (numbers.Integral, lambda rows: rows > 0, "a positive integer"),
    "timeout": (numbers.Real, lambda seconds: 0 < seconds <= 1e8, "a positive number of seconds"),
}


@dataclass(frozen=True)
class Options:
    """The options of `train` that decide what a group's model is."""

    test_size: float | None
    refit: bool
    gate: str | None
    max_rows: int | None
    seed: int
    train_metrics: bool

    @property
    def metric_prefix(self) -> str:
        return METRIC + ("" if self.test_size else "train_")


@dataclass(frozen=True)
class Job:
    spec: Spec  # without outputs and classes, which the models decide
    calling: Calling
    columns: list[Column]  # all that a fit reads: keys, then features, targets, the weight and the order
    weight: str | None
    candidates: Mapping[str | None, Any]  # a lone estimator has the name None
    options: Options
    gate: metrics.Gate | None
    binary: bool  # whether every label in the data is 0 or 1
    keeps_order: bool  # whether the rows come in an order of the user's
    digest: int  # of all that changes a model, but for the rows
    max_failed: float
    timeout: float | None
    fallback: bool
    progress: bool
    fallback_rows: int = field(default_factory=lambda: FALLBACK_ROWS)

    @property
    def fits_on_jvm(self) -> bool:
        return any(map(estimators.is_spark_ml, self.candidates.values()))

    @property
    def float_target(self) -> bool:
        return any(
            c.name in self.spec.targets and c.type in ("float", "double", "decimal") for c in self.columns
        )

    def max_rows(self, depth: int) -> int | None:
        if depth == len(self.spec.keys):
            return self.options.max_rows
        return min(self.options.max_rows or self.fallback_rows, self.fallback_rows)


def plan(engine: Engine, arguments: Mapping[str, Any]) -> Job:
    """``arguments`` are all those of `train`, by name."""
    for name, (kind, is_in_range, wanted) in _NUMBERS.items():
        value, is_optional = arguments[name], name not in ("max_failed", "seed")
        if not (value is None and is_optional) and (
            isinstance(value, bool) or not isinstance(value, kind) or not is_in_range(value)
        ):
            raise InputError(f"{name} is {value!r}. Give {wanted}.")
    calling, options = Calling.of(arguments), Options(*(arguments[option.name] for option in fields(Options)))
    roles = _roles(engine, arguments)
    group_by, features, targets, weight, order_by = roles.values()
    types = engine.read(list(dict.fromkeys(name for listed in roles.values() for name in listed)), group_by)
    keys = [keyed.key_column(name, *types[name]) for name in group_by]
    columns = {name: Column.of(name, *types[name]) for name in types}
    columns |= {key.name: key for key in keys if key.name not in features}

    candidates = estimators.prepare(arguments["estimator"], options.seed, features, bool(weight))
    for role in ("target", "features"):
        if not roles[role] and not all(map(estimators.is_function, candidates.values())):
            raise InputError(f"{role} is empty, and an estimator needs it. Name at least one column.")
    if (options.gate is not None or len(candidates) > 1) and not (options.test_size and targets):
        what = "A choice among candidates" if options.gate is None else "A gate"
        raise InputError(f"{what} is judged on held-out rows. Pass a target and test_size, such as 0.2.")
    estimators.check_spark_ml(candidates, engine.df, targets, calling)
    for name in ("checkpoint", "timeout"):
        if arguments[name] is not None and any(map(estimators.is_spark_ml, candidates.values())):
            raise InputError(
                f"{name} is {arguments[name]!r}, but Spark ML fits in the JVM, where it has no effect. Leave it "
                "out, or use a scikit-learn estimator."
            )
    if (place := arguments["checkpoint"]) is not None and not (
        place and isinstance(place, str | os.PathLike)
    ):
        raise InputError(f"checkpoint is {place!r}. Give a folder or a URI.")
    classifies = estimators.task_of(candidates, calling)
    for name in (name for name in features if columns[name].type == "array"):
        columns[name] = _array_feature(columns, name, list(candidates.values()), engine)
    is_measured = len(targets) == 1 and (options.test_size or options.train_metrics)
    forms = [
        (column.form, repr(getattr(column.categories_dtype, "categories", pd.Index([])).tolist()))
        for column in columns.values()
    ]
    return Job(
        spec=Spec(
            keys=keys,
            features=[columns[name] for name in features],
            order_by=[columns[name] for name in order_by],
            targets=targets,
            functions_digest=digest(calling.functions) if calling.functions else None,
            **calling.spec_fields,
        ),
        calling=calling,
        columns=list(columns.values()),
        weight=weight[0] if weight else None,
        candidates=candidates,
        options=options,
        gate=None
        if options.gate is None
        else metrics.Gate.parse(options.gate, metrics.names_for(classifies)),
        binary=bool(is_measured and classifies is not False and engine.is_binary(targets[0])),
        keeps_order=engine.keeps_order,
        digest=digest(
            (
                candidates,
                options,
                roles,
                forms,
                calling.functions,
                calling.method,
                calling.settings,
                calling.scoring_only,
            )
        ),
        max_failed=arguments["max_failed"],
        timeout=arguments["timeout"] and float(arguments["timeout"]),
        fallback=bool(arguments["fallback"]),
        progress=bool(arguments["progress"]),
    )


def _array_feature(columns: Mapping[str, Column], name: str, candidates: list[Any], engine: Engine) -> Column:
    """Give an array its length, and spread it into columns, unless code of the user's reads it."""
    on_jvm = any(map(estimators.is_spark_ml, candidates))
    if not on_jvm and any(
        estimators.is_function(c) or array_expansion.takes_cells(c, name) for c in candidates
    ):
        return columns[name]
    if not (width := engine.array_length(name)):
        raise InputError(f"The feature {name!r} is null or empty. Fill it, or leave it out.")
    column = replace(columns[name], width=width, spread=not on_jvm)
    if column.spread:
        if clash := columns.keys() & names(column.parts):
            raise InputError(
                f"The elements of {name!r} would replace the column {min(clash)!r}. Rename one of them."
            )
        for candidate in candidates:
            array_expansion.pick_parts(candidate, column)
    return column


def _roles(engine: Engine, arguments: Mapping[str, Any]) -> dict[str, list[str]]:
    """The columns that each argument names."""
    roles = {
        role: as_names(role, arguments[role])
        for role in ("group_by", "features", "target", "weight", "order_by")
    }
    named = list(dict.fromkeys(name for listed in roles.values() for name in listed))
    taken = locate(named, engine.columns, engine.ignores_case)
    if arguments["features"] is None:
        others = dict.fromkeys(name for i, name in enumerate(engine.columns) if i not in taken)
        roles["features"] = as_names("features", others)
        locate(roles["features"], engine.columns, engine.ignores_case)
    if len(roles["weight"]) > 1:
        raise InputError(f"weight is {roles['weight']!r}. Name one column.")
    fold = str.lower if engine.ignores_case else str
    inputs = set(map(fold, roles["group_by"] + roles["features"]))
    if clash := [name for name in roles["target"] if fold(name) in inputs]:
        raise InputError(
            f"Column {clash[0]!r} is the target, so it cannot be a key or a feature too. Remove it there."
        )
    return roles
