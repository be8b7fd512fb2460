"""What `train` was asked to do, checked before any model is fitted."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import pandas as pd

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import Column, names, parts_of
from mlflow_spark_groups.columns.names import as_names, locate
from mlflow_spark_groups.engines.engine import Engine
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.evaluation.metrics import Gate, Metrics
from mlflow_spark_groups.evaluation.splits import Split
from mlflow_spark_groups.pack.groups_table import METRIC
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.pack.traits import PROBA
from mlflow_spark_groups.scoring.calling import Calling
from mlflow_spark_groups.training import array_expansion, estimators, isolation
from mlflow_spark_groups.training.fingerprints import digest
from mlflow_spark_groups.training.forecasting import Forecasting, are_forecasters, plan_forecasts

FALLBACK_ROWS = 100_000  # a fallback model fits on at most this many
MOST_CLASSES = 1000  # where probabilities are measured or blended
KEPT_VALUES, FEWEST_KEPT = 1 << 22, 32  # held-out predictions on the driver: in all, and at least for a group
# For each numeric option: its type, its range, and those in words.
_NUMBERS: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_failed": (numbers.Real, lambda share: 0 <= share <= 1, "a share from 0 to 1"),
    "seed": (numbers.Integral, lambda seed: 0 <= seed < 2**32, "an integer from 0 to 2**32 - 1"),
    "test_size": (
        numbers.Real,
        lambda size: 0 < size < (2**31 if isinstance(size, numbers.Integral) else 1),
        "a share between 0 and 1, or an integer number of rows",
    ),
    "cv": (numbers.Integral, lambda folds: 2 <= folds <= 1000, "a number of folds from 2 to 1000"),
    "interval": (numbers.Real, lambda share: 0 < share < 1, "a coverage between 0 and 1, such as 0.9"),
    "max_rows": (numbers.Integral, lambda rows: rows > 0, "a positive integer"),
    "timeout": (numbers.Real, lambda seconds: 0 < seconds <= 1e8, "a positive number of seconds"),
    "n_jobs": (numbers.Integral, bool, "a number of processes, or -1 for every core"),
}


@dataclass(frozen=True)
class Options:
    """The options of `train` that decide what a group's model is."""

    test_size: float | int | None
    cv: int | None
    refit: bool
    gate: str | None
    max_rows: int | None
    seed: int
    train_metrics: bool
    pool: bool
    interval: float | None

    @property
    def holds_out(self) -> bool:
        return bool(self.test_size or self.cv)

    @property
    def metric_prefix(self) -> str:
        return METRIC + ("" if self.holds_out else "train_")


@dataclass(frozen=True)
class Job:
    spec: Spec  # without outputs and classes, which the models decide
    calling: Calling
    columns: list[Column]  # all that a fit reads: keys, then features, targets, the weight and the order
    weight: str | None
    candidates: Mapping[str | None, Any]  # a lone estimator has the name None
    options: Options
    metrics: Metrics
    gate: Gate | None
    classes: list[Any]  # all labels in the data, if probabilities are needed
    kept_rows: (
        int  # of each group's held-out predictions, how many go to the driver to pool or to set intervals
    )
    binary: bool  # whether every label in the data is 0 or 1
    keeps_order: bool  # whether the rows come in an order of the user's
    digest: int  # of all that changes a model, but for the rows
    max_failed: float
    timeout: float | None
    processes: int  # that fit each task's groups; 1 is the task's own
    fallback: bool
    progress: bool
    forecasting: Forecasting | None  # if the candidates are forecasters
    fallback_rows: int = field(default_factory=lambda: FALLBACK_ROWS)

    @property
    def fits_on_jvm(self) -> bool:
        return any(map(estimators.is_spark_ml, self.candidates.values()))

    @property
    def split(self) -> Split:
        options, season = self.options, self.forecasting.longest_season if self.forecasting else 1
        return Split(options.test_size, options.cv, bool(self.spec.order_by), options.seed, season)

    @property
    def has_parents(self) -> bool:
        """Whether any fallbacks are measured on their groups' held-out rows, and so are kept from those."""
        are_alike = not (
            self.fits_on_jvm or self.forecasting
        )  # whether they are fitted on their groups' very rows
        return self.options.holds_out and bool(self.spec.keys and self.spec.targets) and are_alike

    @property
    def float_target(self) -> bool:
        return any(
            c.name in self.spec.targets and c.type in ("float", "double", "decimal") for c in self.columns
        )

    def max_rows(self, depth: int) -> int | None:
        if depth == len(self.spec.keys) or self.forecasting:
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
    if forecasts := are_forecasters(arguments["estimator"], arguments["freq"]):
        # A model that has not seen the latest periods would forecast them, and not the future.
        features = [] if arguments["features"] is None else arguments["features"]
        arguments = {**arguments, "features": features, "refit": True}
    calling, options = Calling.of(arguments), Options(*(arguments[option.name] for option in fields(Options)))
    roles = _roles(engine, arguments)
    group_by, features, targets, weight, order_by = roles.values()
    types = engine.read(list(dict.fromkeys(name for listed in roles.values() for name in listed)), group_by)
    keys = [keyed.key_column(name, *types[name]) for name in group_by]
    columns = {name: Column.of(name, *types[name]) for name in types}
    columns |= {key.name: key for key in keys if key.name not in features}

    candidates = estimators.prepare(arguments["estimator"], options.seed, features, bool(weight))
    forecasting = plan_forecasts(engine, arguments, roles, columns, candidates) if forecasts else None
    for role, is_needed in (
        ("target", any(map(estimators.needs_target, candidates.values()))),
        ("features", not forecasts and not all(map(estimators.is_function, candidates.values()))),
    ):
        if is_needed and not roles[role]:
            raise InputError(f"{role} is empty, and the estimator needs it. Name at least one column.")
    estimators.check_spark_ml(candidates, engine.df, targets, calling)
    classifies = estimators.task_of(candidates, calling)
    metrics = Metrics.parse(arguments["metrics"], arguments["select"], classifies, forecasts)
    classifies = metrics.classifies
    _check_measuring(arguments, options, roles, candidates, metrics)
    if (place := arguments["checkpoint"]) is not None and not (
        place and isinstance(place, str | os.PathLike)
    ):
        raise InputError(f"checkpoint is {place!r}. Give a folder or a URI.")
    for name in (name for name in features if columns[name].type == "array"):
        columns[name] = _array_feature(columns, name, list(candidates.values()), engine)
    estimators.expect_categories(candidates, parts_of([columns[name] for name in features]))
    is_measured = len(targets) == 1 and (options.holds_out or options.train_metrics)
    classes = []
    if is_measured and classifies is not False and (options.pool or metrics.needs_probabilities):
        classes = _classes(engine, targets[0], candidates, calling)
    is_calibrated = (options.pool or options.interval) and not forecasts
    values = engine.count_groups(keys) * max(len(classes), len(targets)) if is_calibrated else 0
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
            interval=options.interval and float(options.interval),
            freq=str(forecasting.step) if forecasting else "",
            **calling.spec_fields,
        ),
        calling=calling,
        columns=list(columns.values()),
        weight=weight[0] if weight else None,
        candidates=candidates,
        options=options,
        metrics=metrics,
        gate=None if options.gate is None else Gate.parse(options.gate, metrics.names),
        classes=classes,
        kept_rows=values and max(KEPT_VALUES >> values.bit_length(), FEWEST_KEPT),
        binary=bool(is_measured and classifies is not False and engine.is_binary(targets[0])),
        keeps_order=engine.keeps_order,
        digest=digest(
            (
                candidates,
                options,
                metrics,
                roles,
                forms,
                calling.functions,
                calling.method,
                calling.settings,
                calling.scoring_only,
                forecasting and (*forecasting.step, forecasting.season),
            )
        ),
        max_failed=arguments["max_failed"],
        processes=_processes(engine, keys, arguments["n_jobs"]),
        timeout=arguments["timeout"] and float(arguments["timeout"]),
        fallback=bool(arguments["fallback"] or options.pool),
        progress=bool(arguments["progress"]),
        forecasting=forecasting,
    )


def _processes(engine: Engine, keys: list[Column], n_jobs: int | None) -> int:
    if n_jobs in (None, 1):
        return 1
    if not isinstance(engine.df, pd.DataFrame):
        raise InputError(f"n_jobs is {n_jobs}, but Spark already fits on all its cores. Leave out n_jobs.")
    return isolation.process_count(n_jobs, engine.count_groups(keys))


def _check_measuring(
    arguments: Mapping[str, Any],
    options: Options,
    roles: Mapping[str, list[str]],
    candidates: Mapping[str | None, Any],
    metrics: Metrics,
) -> None:
    """Refuse options that need held-out rows where there are none, or that do not suit the estimator."""
    uses = {
        "A gate is judged": options.gate is not None,
        "A choice among candidates is judged": len(candidates) > 1,
        "Pooling learns its weights": options.pool,
        "An interval is measured": options.interval and not metrics.forecasts,
        "cv measures a model": options.cv,
    }
    if any(uses.values()) and not (options.holds_out and roles["target"]):
        use = next(use for use, is_asked in uses.items() if is_asked)
        raise InputError(f"{use} on held-out rows. Pass a target and test_size, such as 0.2, or cv.")
    if (
        options.test_size
        and not roles["target"]
        and not all(map(estimators.is_function, candidates.values()))
    ):
        raise InputError(
            "test_size holds rows out for metrics, and those need a target. Leave out test_size."
        )
    if isinstance(options.test_size, float) and options.test_size * (options.cv or 1) > 1:
        raise InputError(
            f"cv={options.cv} windows of test_size={options.test_size} are more than all the rows. Lower one of them."
        )
    if options.pool and not roles["group_by"]:
        raise InputError(
            "pool blends a group's model with its parent's, and group_by is empty. Leave out pool."
        )
    if options.interval and (metrics.classifies or len(roles["target"]) > 1):
        raise InputError("An interval needs a regressor with one target. Leave out interval.")
    if any(map(estimators.is_spark_ml, candidates.values())):
        asked = {name: arguments[name] or None for name in ("checkpoint", "timeout", "pool", "interval")}
        asked["metrics"] = metrics.extras if metrics.needs_probabilities else None
        for name in (name for name, value in asked.items() if value is not None):
            raise InputError(
                f"{name} is {asked[name]!r}, but Spark ML fits in the JVM, where that is not available. Leave it "
                "out, or use a scikit-learn estimator."
            )


def _classes(
    engine: Engine, target: str, candidates: Mapping[str | None, Any], calling: Calling
) -> list[Any]:
    """The columns of the probabilities that are measured or blended. A fit function may turn out not to need them."""
    known = [candidate for candidate in candidates.values() if estimators.classifies(candidate)]
    for candidate in known:
        if calling.has_predict or not hasattr(candidate, PROBA):
            cause = "a predict function gives" if calling.has_predict else f"{type(candidate).__name__} gives"
            raise InputError(
                f"pool, log_loss and roc_auc need probabilities, and {cause} none. Use a classifier's own "
                "predict_proba, as of CalibratedClassifierCV, or leave those out."
            )
    labels = engine.labels(target, MOST_CLASSES)
    if known and labels is None:
        raise InputError(
            f"The target {target!r} has more than {MOST_CLASSES:,} labels, which is the limit for pool, log_loss and "
            "roc_auc. Join rare labels, or leave those out."
        )
    return sorted(labels or ())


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
