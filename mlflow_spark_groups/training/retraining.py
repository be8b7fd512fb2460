"""``base=``: which groups are fitted anew, and which keep what an earlier pack holds."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.group_batches import Chunk
from mlflow_spark_groups.engines.engine import Engine, Source
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack import carrying, compatibility, groups_table
from mlflow_spark_groups.pack.builder import PackBuilder
from mlflow_spark_groups.pack.index import keys_of
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.shards import Put
from mlflow_spark_groups.storage.store import Store
from mlflow_spark_groups.training import estimators
from mlflow_spark_groups.training.job import Job

FITTED, CARRIED, KEPT = "fitted", "carried", "kept"  # a record's origin
_SHRUNK = "shrunk"  # never stored: it stops the job
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Base:
    source: Source
    allow_fewer_rows: bool
    difference: str | None  # how this job would call the base's models otherwise, so that none can stay
    frozen: frozenset[int] = frozenset()  # rows of the base's table: fallbacks that the data cannot refit

    @classmethod
    def open(cls, pack: Pack, engine: Engine, job: Job, allow_fewer_rows: bool) -> Base:
        """Refuse, before any fit, a base whose models the job would have to carry and could not."""
        keys = job.spec.keys
        if found := compatibility.mismatch(pack.spec, job.spec):
            raise InputError(
                f"base differs in {found.what}: it has {found.old}, and this job has {found.new}. "
                "Make them the same, or train without base."
            )
        classifies = list(map(estimators.classifies, job.candidates.values()))
        differences = compatibility.differences(pack, job.spec, job.spec.functions_digest, classifies)
        base = cls(engine.share(pack), allow_fewer_rows, next(differences, None))
        why, remedy = None, "Pass the rows of all groups, undo that change, or train without base."
        if base.difference:
            why = f"their models cannot be carried, because {base.difference}"
        elif (job.options.pool and not pack.spec.pool) or (job.fallback and not base.has_fallbacks):
            why = "new fallbacks would not see their rows"
        elif job.options.pool and job.options.interval:
            why = "the interval of a blend can be measured only with fallbacks that are fitted again"
            remedy = "Pass the rows of all groups: those that have not changed are still carried."
        if why:
            table, given = pack.groups(), engine.distinct_keys(keys)
            absent = _absent(pack, table, given) & (table["entry"].to_numpy() >= 0)
            if absent.any():
                example = keyed.describe(keys, keys_of(table, len(keys)), int(absent.argmax()))
                raise InputError(
                    f"The data lacks {absent.sum():,} of base's groups, such as {example}, and {why}. {remedy}"
                )
        if base.difference:
            logger.info("Every group is fitted again, because %s.", base.difference)
        return base

    @property
    def has_fallbacks(self) -> bool:
        return bool(self.source.pack.manifest.counts["fallbacks"])

    def origins(self, chunk: Chunk, fingerprints: np.ndarray) -> np.ndarray:
        """On an executor: for each group of a chunk, whether to fit it."""
        pack, origins = self.source.open(), np.full(len(chunk.rows), FITTED, object)

        def read() -> tuple[tuple[np.ndarray, np.ndarray], int]:
            table = pack.groups(["rows", "fingerprint", "status"])
            settled = pc.if_else(
                pc.equal(table["status"], "failed"), 0, table["fingerprint"]
            )  # failures are retried
            rows, known = (
                np.append(column.fill_null(0).to_numpy(), 0) for column in (table["rows"], settled)
            )
            return (rows, known), 2 * rows.nbytes

        earlier_rows, earlier_fingerprints = pack.cached("fingerprints", read)
        found = pack.index()[0].match(chunk.keys, len(origins))[-1]
        if len(chunk.keys) == len(pack.spec.keys) and not self.allow_fewer_rows:
            origins[2 * chunk.rows < earlier_rows[found]] = _SHRUNK
        if not self.difference:
            origins[(earlier_fingerprints[found] == fingerprints) | np.isin(found, list(self.frozen))] = (
                CARRIED
            )
        return origins

    def after_groups(self, records: pa.Table) -> Base:
        """Refuse data that looks like a delta, and freeze each fallback that has a group outside ``records``."""
        pack = self.source.pack
        old, keys = pack.groups(), pack.spec.keys
        if len(shrunk := records.filter(pc.field("origin") == _SHRUNK)):
            raise InputError(
                f"{len(shrunk):,} groups have under half of the rows that they had in base: "
                f"{keyed.describe(keys, keys_of(shrunk, len(keys)), 0)} has {shrunk['rows'][0]} and had "
                f"{old['rows'][int(pack.rows_of(shrunk)[0])]}. A refit uses only the rows given, so pass all the "
                "rows of each group, or pass allow_fewer_rows=True if this is meant."
            )
        absent = old.filter(_absent(pack, old, keys_of(records, len(keys))))
        above = pack.index()[0].match(keys_of(absent, len(keys)), len(absent))[:-1]
        return self if self.difference else replace(self, frozen=frozenset(np.unique(above).tolist()) - {-1})

    def carry(self, engine: Engine, builder: PackBuilder, store: Store, progress: bool) -> pa.Table:
        """Give the builder each record and model of the base that no new one replaces. Returns those records."""
        pack, records = self.source.pack, groups_table.join(builder.records)
        old, found = pack.groups(), pack.rows_of(records)
        has_model = old["entry"].to_numpy() >= 0
        has_lost_model = np.append(has_model, False)[found] & np.asarray(
            pc.not_equal(records["status"], "ok")
        )
        keeps_model = has_lost_model & (not self.difference)
        is_new = ~keeps_model & np.asarray(pc.equal(records["origin"], FITTED))
        origin, error = np.full(len(old), CARRIED, object), np.array(old["error"].to_numpy(), object)
        origin[found[keeps_model]] = KEPT
        reasons = records["error"].filter(keeps_model).to_numpy()
        error[found[keeps_model]] = "The refit gave no model, so the earlier one stays. " + reasons
        stays = ~has_model if self.difference else np.ones(len(old), bool)
        stays[found[is_new & (found >= 0)]] = False
        old = groups_table.replace(old, origin=origin, error=error).filter(stays)
        # A fit function shows only now what its models predict.
        if (
            (stays & has_model).any()
            and builder.entry_count
            and bool(builder.traits.classes) != bool(pack.spec.classes)
        ):
            raise InputError(
                f"Models of base cannot be carried, because {compatibility.OTHER_TASK}. Train without base."
            )
        builder.records = [records.filter(is_new)]
        label = "Carrying over" if progress else None
        carrying.carry(
            builder, old, lambda work: engine.map_parts(partial(_copy, self.source), work, store, label)
        )
        return old


def _copy(source: Source, part: pa.Table, put: Put) -> PackBuilder:
    return carrying.copy(source.open(), part, put)


def _absent(pack: Pack, table: pa.Table, keys: Sequence[pa.Array]) -> np.ndarray:
    """Which rows of the pack's groups table are groups that are not among these keys."""
    absent = np.append(table["level"].to_numpy() == len(keys), False)
    absent[pack.index()[0].match(keys, len(keys[0]) if keys else 1)[-1]] = False
    return absent[:-1]
