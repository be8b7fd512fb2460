"""What a job tells the user: the error that ends it, its one warning, and its parameters and metrics."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups import masking
from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.errors import TrainingError, warn
from mlflow_spark_groups.evaluation.standing import Standing
from mlflow_spark_groups.pack.groups_table import METRIC
from mlflow_spark_groups.pack.index import keys_of
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.training import failures, forecasting
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.retraining import KEPT
from mlflow_spark_groups.training.task_result import TaskResult


def _has(records: pa.Table, status: str) -> np.ndarray:
    """A mask, since a copy of the records may not fit in memory."""
    return np.asarray(pc.equal(records["status"], status))


def _causes(job: Job, records: pa.Table) -> str:
    errors, keys = records["error"].to_pylist(), keys_of(records, len(job.spec.keys))
    lines = []
    for error, count in Counter(errors).most_common(3):
        row = errors.index(error)
        example = keyed.describe(job.spec.keys[: records["level"][row].as_py()], keys, row)
        lines.append(f"\n  {example}{f' and {count - 1:,} more' if count > 1 else ''}: {error}")
    return "".join(lines)


def judge(job: Job, records: pa.Table, gave_up: bool, has_earlier_models: bool) -> None:
    """Raise if too few groups have a model for the pack to be logged."""
    failed, rejected = (records.filter(_has(records, status)) for status in ("failed", "rejected"))
    if gave_up or len(failed) == len(records) or len(failed) > job.max_failed * len(records) + 1e-9:
        extent = "groups tried before the job gave up" if gave_up else "groups"
        advice = "Mend the cause."
        if gave_up:
            advice = "Mend the cause or, if other groups may fit, pass max_failed=1 to try them all."
        elif len(failed) < len(records):
            advice = (
                f"Mend the cause, or raise max_failed (now {job.max_failed:g}) to keep the groups that fit."
            )
        commonest = Counter(failed["error"].to_pylist()).most_common(1)[0][0]
        cause = failures.exception_for(commonest)
        # A failure on an executor has no exception to chain, so its traceback is shown.
        where = None if cause else failed["traceback"][failed["error"].index(commonest).as_py()].as_py()
        raise TrainingError(
            f"{len(failed):,} of {len(records):,} {extent} failed, so nothing was logged. {advice}"
            + _causes(job, failed)
            + (f"\nThe first of these arose here. {where}" if where else "")
        ) from cause
    if len(failed) + len(rejected) == len(records) and not has_earlier_models:
        raise TrainingError(
            f"No group passed the gate, so nothing was logged. Loosen it or improve the model.{_causes(job, rejected)}"
        )


def warn_once(
    job: Job,
    records: pa.Table,
    from_base: pa.Table,
    stale_fallbacks: int,
    results: list[TaskResult],
    select: str,
) -> None:
    """One warning for all that was left out, and one for all that the fits warned of."""
    is_group = records["level"].to_numpy() == len(job.spec.keys)
    notes = []
    if unlabelled := pc.sum(records["unlabelled_rows"].filter(is_group)).as_py():
        notes.append(
            f"{unlabelled:,} rows have no target and were left out (see load_model(uri).groups.unlabelled_rows)."
        )
    for table, is_member in (("groups", is_group), ("fallbacks", ~is_group)):
        if len(failed := records.filter(is_member & _has(records, "failed"))):
            count = f"{len(failed):,} of {is_member.sum():,}"
            notes.append(f"{count} {table} failed (see load_model(uri).{table}):{_causes(job, failed)}")
    if len(partly := records.filter(_has(records, "ok") & np.asarray(records["error"].is_valid()))):
        notes.append(
            f"A candidate failed in {len(partly):,} groups, which chose another:{_causes(job, partly)}"
        )
    if len(kept := from_base.filter(pc.field("origin") == KEPT)):
        notes.append(f"{len(kept):,} groups keep their model from base:{_causes(job, kept)}")
    if stale_fallbacks:
        notes.append(
            f"{stale_fallbacks:,} fallbacks were carried from base, as the data lacks some of their groups."
        )
    if "test_rows" in records.column_names:
        held = records["test_rows"].filter(is_group).drop_null().to_numpy()
        if 2 * (whole := np.count_nonzero(held == 0)) > len(held):
            notes.append(
                f"{whole:,} of {len(held):,} groups are too small to hold rows out, and have no metrics."
            )
    if not job.options.pool and (found := Standing.of(records, len(job.spec.keys), select)) and found.loses:
        notes.append(
            f"The groups' own models do worse than shared ones: on held-out rows their {select} is {found.own:.4g}, "
            f"their parents' {found.parent:.4g}, and one global model's {found.global_model:.4g}. The parent is better "
            f"for {found.worse:,} of {found.groups:,} groups. Pass pool=True to blend each model with its parent."
        )
    if notes:
        warn("\n".join(notes))
    if of_fits := {category: text for result in results for category, text in result.warnings.items()}:
        listed = "".join(f"\n  {category}: {text}" for category, text in of_fits.items())
        warn(f"The estimator warned while fitting some groups:{listed}")


def facts(job: Job, base_uri: str | None, has_fallbacks: bool) -> dict[str, str]:
    """How the pack was made, for the logged model's parameters and the report."""
    describe = forecasting.describe if job.forecasting else masking.describe
    shown = {name: describe(candidate) for name, candidate in job.candidates.items()}
    found = {
        "estimator": "; ".join(text if name is None else f"{name}: {text}" for name, text in shown.items()),
        "group_by": ", ".join(names(job.spec.keys)),
        "target": ", ".join(job.spec.targets),
        "features": ", ".join(names(job.spec.features)),
        "order_by": ", ".join(names(job.spec.order_by)),
        "freq": job.spec.freq,
        "weight": job.weight,
        **asdict(job.options),
        "train_metrics": None,
        "metrics": ", ".join([*job.metrics.extras, *dict(job.metrics.functions)]),
        "select": job.metrics.select,
        "fallback": job.fallback or has_fallbacks,
        "base": base_uri,
    }
    return {
        name: " ".join(str(value).split())[:1000] for name, value in found.items() if value or name == "seed"
    }


def metrics(table: pa.Table, spec: Spec) -> dict[str, float]:
    """For the logged model. Like the report's, they cover every group that was measured, rejected or not."""
    table = table[int(table["level"].to_numpy().searchsorted(len(spec.keys))) :]  # fallbacks come first
    figures: dict[str, float] = {"groups": len(table)} | {
        f"groups_{s}": int(_has(table, s).sum()) for s in ("ok", "failed", "rejected")
    }
    figures |= {name: pc.sum(table[name]).as_py() or 0 for name in ("rows", "unlabelled_rows")}
    for name in (name for name in table.column_names if name.startswith(METRIC)):
        values, metric = table[name].to_numpy(), name.removeprefix(METRIC)
        if (values := values[np.isfinite(values)]).size:
            figures |= {f"mean_{metric}": values.mean(), f"median_{metric}": np.median(values)}
    if found := Standing.of(table, len(spec.keys), spec.select):
        overall = {
            "own": found.own,
            "parent": found.parent,
            "global": found.global_model,
            "pooled": found.pooled,
        }
        figures |= {f"{kind}_{found.metric}": value for kind, value in overall.items() if value is not None}
        figures["groups_worse_than_parent"] = found.worse
    return {name: float(value) for name, value in figures.items()}
