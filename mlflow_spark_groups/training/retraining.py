"""``base=``: which groups are fitted anew, and which keep what an earlier pack holds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.chunks import Chunk
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.engines.spark.pack_copies import Source
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.builder import Part
from mlflow_spark_groups.pack.index import keys_of
from mlflow_spark_groups.pack.manifest import FUNCTIONS
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring.dependence import Dependence
from mlflow_spark_groups.scoring.results import PROBA
from mlflow_spark_groups.training import estimators
from mlflow_spark_groups.training.job import Job

FITTED, CARRIED, KEPT = "fitted", "carried", "kept"
_OTHER_TASK = "one of the two has classifiers and the other does not"
_SHRUNK = "shrunk"  # never stored: it stops the job


def with_base(data: Any, driver: ModuleType, job: Job, source: Source) -> Job:
    """Refuse, before any fit, a base whose models this job would have to carry and could not."""
    base = source.pack
    old, new = base.spec, job.spec
    facts = {
        "keys": lambda spec: [f"{key.name}: {key.arrow}" for key in spec.keys],
        "features": lambda spec: names(spec.features),
        "target": lambda spec: spec.targets or new.targets,  # models packed without data have none
        "scoring_only": lambda spec: spec.scoring_only,
        "a predict function": lambda spec: spec.has_predict,
    }
    for what, fact in facts.items():
        if fact(old) != fact(new):
            raise InputError(
                f"base differs in {what}: it has {fact(old)}, and this job has {fact(new)}. "
                "Make them the same, or train without base."
            )
    had_fallbacks, differs = bool(base.manifest.counts["fallbacks"]), next(_differences(job, base), None)
    if differs or (job.fallback and not had_fallbacks):
        table, keys = base.groups(), driver.distinct_keys(data, new.keys)
        absent = (table["level"].to_numpy() == len(new.keys)) & (table["entry"].to_numpy() >= 0)
        found = base.index()[0].match(keys, len(keys[0]) if keys else 1)[-1]
        absent[found[found >= 0]] = False
        if absent.any():
            example = keyed.describe(new.keys, keys_of(table, len(new.keys)), int(absent.argmax()))
            why = (
                f"their models cannot be carried, because {differs}"
                if differs
                else "new fallbacks would not see their rows"
            )
            raise InputError(
                f"The data lacks {absent.sum():,} of base's groups, such as {example}, and {why}. Pass the rows of "
                "all groups, undo that change, or train without base."
            )
    return replace(job, base=source, base_differs=differs, fallback=job.fallback or had_fallbacks)


def _differences(job: Job, base: Pack) -> Iterator[str]:
    """The ways in which this job's pack would call a model of the base otherwise than the base does."""
    old, new = base.spec, job.spec
    if (base.manifest.file(FUNCTIONS) or job.functions) and old.functions_digest != new.functions_digest:
        yield "the predict, preprocess or postprocess function changed"
    usual = {"", "predict", "forward", PROBA} if old.classes else {"", "predict", "forward"}
    if old.method != new.method and not {old.method, new.method} <= usual:
        yield f"the method was {old.method!r} and is {new.method or 'predict'!r}"
    if old.settings.get("input_shapes") != new.settings.get("input_shapes"):
        yield "input_shapes changed"
    if not old.has_predict and (not old.classes) in map(estimators.classifies, job.candidates.values()):
        yield _OTHER_TASK
    if old.order_by and names(old.order_by) != names(new.order_by):
        yield f"order_by was {names(old.order_by)} and is {names(new.order_by)}"
    # The kernel reads integers and doubles alike.
    by_value = base.manifest.counts["compiled"] == base.manifest.counts["entries"]
    for before, now in zip(old.shown, new.shown, strict=False):
        is_alike = by_value and {before.type, now.type} <= {"int32", "int64", "double"}
        if before.differs_from(now) and not is_alike:
            change = (
                "has other categories" if before.form == now.form else f"was {before.form} and is {now.form}"
            )
            yield f"the column {now.name!r} {change}"


def inherited(base: Pack, fitted: Part) -> Part:
    """What the new pack has to know about the models that it takes from the base."""
    spec = base.spec
    if fitted.entries and bool(fitted.classes) != bool(
        spec.classes
    ):  # a fit function shows its task only now
        raise InputError(f"Models of base cannot be carried, because {_OTHER_TASK}. Train without base.")
    dependence = (
        Dependence.NONE if not spec.whole_groups else Dependence.ORDER if spec.order_by else Dependence.ROWS
    )
    return Part(classes=set(spec.classes), outputs=spec.outputs, dependence=dependence)


def origins(job: Job, chunk: Chunk, fingerprints: np.ndarray) -> np.ndarray:
    """On an executor: for each group of a chunk, whether to fit it."""
    result = np.full(len(chunk.rows), FITTED, object)
    if job.base is None:
        return result
    base = job.base.open()

    def facts() -> tuple[tuple[np.ndarray, np.ndarray], int]:
        table = base.groups(["rows", "fingerprint", "status"])
        # Failures are tried again.
        settled = pc.if_else(pc.equal(table["status"], "failed"), 0, table["fingerprint"])
        rows, known = (np.append(column.fill_null(0).to_numpy(), 0) for column in (table["rows"], settled))
        return (rows, known), 2 * rows.nbytes

    earlier_rows, earlier_fingerprints = base.cached("fingerprints", facts)
    found = base.index()[0].match(chunk.keys, len(result))[-1]
    if len(chunk.keys) == len(job.spec.keys) and not job.allow_fewer_rows:
        result[2 * chunk.rows < earlier_rows[found]] = _SHRUNK
    if not job.base_differs:
        result[(earlier_fingerprints[found] == fingerprints) | np.isin(found, list(job.frozen))] = CARRIED
    return result


def _rows_in_base(base: Pack, records: pa.Table) -> np.ndarray:
    levels = base.index()[0].match(keys_of(records, len(base.spec.keys)), len(records))
    return np.array(levels)[records["level"].to_numpy(), np.arange(len(records))]


def after_groups(job: Job, base: Pack, records: pa.Table) -> Job:
    """Refuse what looks like a delta, and freeze each fallback that has a group outside ``records``."""
    old, found, keys = base.groups(), _rows_in_base(base, records), job.spec.keys
    if (shrunk := np.flatnonzero(pc.equal(records["origin"], _SHRUNK))).size:
        row = int(shrunk[0])
        raise InputError(
            f"{len(shrunk):,} groups have under half of the rows that they had in base: "
            f"{keyed.describe(keys, keys_of(records, len(keys)), row)} has {records['rows'][row]} and had "
            f"{old['rows'][int(found[row])]}. A refit uses only the rows given, so pass all the rows of each group, "
            "or pass allow_fewer_rows=True if this is meant."
        )
    absent = old["level"].to_numpy() == len(keys)
    absent[found[found >= 0]] = False
    above = base.index()[0].match(keys_of(old.filter(absent), len(keys)), int(absent.sum()))[:-1]
    return job if job.base_differs else replace(job, frozen=frozenset(np.unique(above).tolist()) - {-1})


def split(base: Pack, records: pa.Table, can_keep: bool) -> tuple[pa.Table, pa.Table]:
    """The new records that stand, and the base's records that stand beside them."""
    old, found = base.groups(), _rows_in_base(base, records)
    had_model = np.append(old["entry"].to_numpy() >= 0, False)[found]
    kept = had_model & np.asarray(pc.not_equal(records["status"], "ok")) & can_keep
    stands = ~kept & np.asarray(pc.equal(records["origin"], FITTED))
    origin, error = np.full(len(old), CARRIED, object), old["error"].to_numpy().copy()
    origin[found[kept]] = KEPT
    error[found[kept]] = (
        "The refit gave no model, so the earlier one stays. " + records["error"].filter(kept).to_numpy()
    )
    remains = np.ones(len(old), bool) if can_keep else old["entry"].to_numpy() < 0
    remains[found[stands & (found >= 0)]] = False
    return records.filter(stands), groups_table.replace(old, origin=origin, error=error).filter(remains)
