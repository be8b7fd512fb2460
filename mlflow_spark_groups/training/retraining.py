"""``base=``: which groups are fitted anew, and which keep what an earlier pack holds."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack import groups
from mlflow_spark_groups.pack import keys as keyed
from mlflow_spark_groups.pack.columns import names
from mlflow_spark_groups.pack.index import keys_of
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.spark.slicing import Chunk
from mlflow_spark_groups.training.job import Job

FITTED, CARRIED, KEPT = "fitted", "carried", "kept"
_SHRUNK = "shrunk"  # never stored: it stops the job


def check_base(job: Job, base: Pack) -> None:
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
    return replace(job, frozen=frozenset(np.unique(above).tolist()) - {-1})


def split(base: Pack, records: pa.Table) -> tuple[pa.Table, pa.Table]:
    """The new records that stand, and the base's records that stand beside them."""
    old, found = base.groups(), _rows_in_base(base, records)
    had_model = np.append(old["entry"].to_numpy() >= 0, False)[found]
    kept = had_model & np.asarray(pc.equal(records["status"], "failed"))
    stands = ~kept & np.asarray(pc.equal(records["origin"], FITTED))
    origin, error = np.full(len(old), CARRIED, object), old["error"].to_numpy().copy()
    origin[found[kept]] = KEPT
    error[found[kept]] = (
        "The refit failed, so the earlier model stays. " + records["error"].filter(kept).to_numpy()
    )
    remains = np.ones(len(old), bool)
    remains[found[stands & (found >= 0)]] = False
    return records.filter(stands), groups.replace(old, origin=origin, error=error).filter(remains)
