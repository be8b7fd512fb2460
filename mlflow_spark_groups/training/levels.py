"""A whole training job on the driver: its levels, its verdict, and what it has to report."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.errors import InputError, TrainingError, warn
from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.builder import Part, merge
from mlflow_spark_groups.pack.index import KeyIndex, keys_of
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.scoring.dependence import Dependence
from mlflow_spark_groups.training import retraining, sparkml
from mlflow_spark_groups.training.job import Job


def fit_all(data: Any, driver: ModuleType, job: Job) -> tuple[Spec, Part]:
    """Fit the groups and their fallbacks, and bring over what stays of the base."""
    fitting, depth = sparkml if job.fits_on_jvm else driver, len(job.spec.keys)
    if job.spec.whole_groups:
        _refuse_mixed_series(job)
    whole = Part()
    for level in range(depth, -1 if job.fallback else depth - 1, -1):
        whole = merge([whole, *fitting.fit_level(data, job, level)])
        if whole.withdrawn:
            return fit_all(data, driver, replace(job, withdrawn=job.withdrawn | whole.withdrawn))
        if level == depth:
            records = groups_table.join(whole.records)
            job = retraining.after_groups(job, job.base.pack, records) if job.base else job
            _judge(job, records, whole.abandoned)
        if whole.dependence == Dependence.ORDER:
            _refuse_mixed_series(job)
    if (
        whole.dependence == Dependence.ORDER
        and not job.order_by
        and not (job.spec.whole_groups or isinstance(data, pa.Table))
    ):
        raise InputError(
            "The models' predictions depend on the order of their rows, and a Spark DataFrame has none. Pass order_by."
        )
    records = groups_table.join(whole.records)
    records = fitted = _with_fallback_totals(records, depth) if job.fallback else records
    whole.records, old = [records], records[:0]
    if job.base:
        records, old = retraining.split(job.base.pack, fitted, can_keep=not job.base_differs)
        whole.records = [records]
        carried = (
            [retraining.inherited(job.base.pack, whole)]
            if pc.any(pc.greater_equal(old["entry"], 0)).as_py()
            else []
        )
        whole = merge([whole, *driver.carry(data, job, old), *carried])
    _warn(job, fitted, old, whole.warnings)
    needs_order = job.spec.has_predict or job.spec.whole_groups or whole.dependence == Dependence.ORDER
    return job.spec if needs_order else replace(job.spec, order_by=[]), whole


def _refuse_mixed_series(job: Job) -> None:
    if job.fallback and job.order_by:
        raise InputError(
            "The models read their rows as one series, and a fallback would be fitted on many groups' series mixed "
            "together. Leave out fallback."
        )


def _with_fallback_totals(records: pa.Table, depth: int) -> pa.Table:
    """A fallback's task may have seen only a thinned share of its rows, so count them from its groups."""
    is_group = records["level"].to_numpy() == depth
    members = records.filter(is_group)
    owners = np.ravel(KeyIndex(records, depth).match(keys_of(members, depth), len(members)))
    totals = {}
    for name in ("rows", "unlabelled_rows"):
        counts = np.tile(members[name].fill_null(0), depth + 1)
        totals[name] = np.bincount(owners + 1, counts, len(records) + 1)[1:].astype(np.int64)
    return groups_table.replace(records, **totals)


def _where(records: pa.Table, status: str) -> pa.Table:
    return records.filter(pc.equal(records["status"], status))


def _causes(job: Job, records: pa.Table) -> str:
    errors, keys = records["error"].to_pylist(), keys_of(records, len(job.spec.keys))
    lines = []
    for error, count in Counter(errors).most_common(3):
        row = errors.index(error)
        example = keyed.describe(job.spec.keys[: records["level"][row].as_py()], keys, row)
        lines.append(f"\n  {example}{f' and {count - 1:,} more' if count > 1 else ''}: {error}")
    return "".join(lines)


def _judge(job: Job, records: pa.Table, abandoned: bool) -> None:
    failed, rejected = _where(records, "failed"), _where(records, "rejected")
    if abandoned or len(failed) == len(records) or len(failed) > job.max_failed * len(records) + 1e-9:
        extent = "groups tried before the job gave up" if abandoned else "groups"
        raise TrainingError(
            f"{len(failed):,} of {len(records):,} {extent} failed, so nothing was logged. Mend the cause, or raise "
            f"max_failed (now {job.max_failed:g}) to keep the groups that fit.{_causes(job, failed)}"
        )
    if len(failed) + len(rejected) == len(records) and (job.base is None or job.base_differs):
        raise TrainingError(
            f"No group passed the gate, so nothing was logged. Loosen it or improve the model.{_causes(job, rejected)}"
        )


def _warn(job: Job, records: pa.Table, from_base: pa.Table, of_fits: dict[str, str]) -> None:
    """One warning for all that was left out, and one for all that the fits warned of."""
    is_group = records["level"].to_numpy() == len(job.spec.keys)
    notes = []
    if unlabelled := int(np.sum(records["unlabelled_rows"].fill_null(0).to_numpy()[is_group])):
        where = "load_model(uri).groups.unlabelled_rows"
        notes.append(f"{unlabelled:,} rows have no target and were left out (see {where}).")
    for table, members in (("groups", records.filter(is_group)), ("fallbacks", records.filter(~is_group))):
        if len(failed := _where(members, "failed")):
            count = f"{len(failed):,} of {len(members):,}"
            notes.append(f"{count} {table} failed (see load_model(uri).{table}):{_causes(job, failed)}")
    fitted = records.filter(pc.equal(records["origin"], retraining.FITTED))
    if len(partly := _where(fitted, "ok").filter(pc.field("error").is_valid())):
        notes.append(
            f"A candidate failed in {len(partly):,} groups, which chose among the others:{_causes(job, partly)}"
        )
    if len(kept := from_base.filter(pc.field("origin") == retraining.KEPT)):
        notes.append(f"{len(kept):,} groups keep their model from base:{_causes(job, kept)}")
    if job.frozen:
        notes.append(
            f"{len(job.frozen):,} fallbacks were carried from base unchanged, as the data lacks some of their groups."
        )
    if notes:
        warn("\n".join(notes))
    if of_fits:
        listed = "".join(f"\n  {category}: {text}" for category, text in of_fits.items())
        warn(f"The estimator warned while fitting some groups:{listed}")


def summary(table: pa.Table, key_count: int) -> dict[str, float]:
    """Metrics for the logged model. Like the report's, they cover every group that was measured, rejected or not."""
    table = table.filter(pc.equal(table["level"], key_count))
    figures = {
        "groups": len(table),
        **{f"groups_{s}": len(_where(table, s)) for s in ("ok", "failed", "rejected")},
    }
    figures |= {name: pc.sum(table[name]).as_py() or 0 for name in ("rows", "unlabelled_rows")}
    for name in (name for name in table.column_names if name.startswith(groups_table.METRIC)):
        values, metric = table[name].to_numpy(), name.removeprefix(groups_table.METRIC)
        if (values := values[np.isfinite(values)]).size:
            figures |= {f"mean_{metric}": values.mean(), f"median_{metric}": np.median(values)}
    return {name: float(value) for name, value in figures.items()}
