"""The one way to make a pack: add or carry models, join other tasks' builders, and commit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mlflow_spark_groups.errors import StorageError
from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.checksums import VerifiedFile, size_fault
from mlflow_spark_groups.pack.code import needs
from mlflow_spark_groups.pack.code.pickling import Needs
from mlflow_spark_groups.pack.manifest import GROUPS, MANIFEST, SHARDS, WIDENED, File, Manifest, Spec, digest
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.shards import Put, ShardWriter
from mlflow_spark_groups.pack.traits import Traits
from mlflow_spark_groups.storage.store import Store

_FILES_AT_ONCE = 8


class PackBuilder:
    """Each task fills one, and sends it to the driver once it is closed. It then holds no model's bytes."""

    def __init__(self, put: Put, scoring_only: bool) -> None:
        self.records: list[pa.Table] = []  # rows of the groups table; `entry` counts through `shards`
        self.shards: list[File] = []
        self.record_files: list[File] = []
        self.traits = Traits()
        self.needs: Needs = set()
        self.entry_count = self.compiled_count = self.unpacked_bytes = 0
        self._put, self._scoring_only = put, scoring_only
        self._writer = ShardWriter(put)
        self._unwritten: list[pa.Table] = []  # records that wait for their shard to end
        self._first_unwritten = 0  # the first entry of the first shard that has no file of records
        self._unread: list[tuple[File, int]] = []  # files that stand in for records, and their first entries

    def add(self, entries: pa.Table, records: pa.Table) -> None:
        """Append groups, which have a row in both tables. Only those whose status is ok keep their entry."""
        is_ok, entry = np.asarray(pc.equal(records["status"], "ok")), np.full(len(records), -1)
        entry[is_ok] = self.add_entries(entries if is_ok.all() else entries.filter(is_ok))
        self.add_records(groups_table.replace(records, entry=entry))

    def add_entries(self, entries: pa.Table) -> np.ndarray:
        """Append models, and give their numbers. Their records follow in the same order."""
        if WIDENED not in entries.column_names:  # as in format 1
            entries = entries.append_column(WIDENED, pa.nulls(len(entries), pa.string()))
        if self._scoring_only:
            nothing = pa.nulls(len(entries), pa.large_binary())
            entries = entries.set_column(entries.column_names.index("model"), "model", nothing)
        self._writer.add(entries)
        self.entry_count += len(entries)
        self.compiled_count += int(np.count_nonzero(pc.list_value_length(entries["code"]).to_numpy()))
        return np.arange(self.entry_count - len(entries), self.entry_count)

    def add_records(self, records: pa.Table) -> None:
        self.records.append(records)
        # Parents may lie in any shard, so only the groups table can number them.
        self._unwritten.append(
            records.drop_columns([name for name in records.column_names if name == "parents"])
        )
        self._write_records()

    def _write_records(self) -> None:
        """Store the records of each shard that has ended beside it."""
        for shard in self._writer.shards[len(self.record_files) :] if self.records else ():
            waiting, first = groups_table.join(self._unwritten), self._first_unwritten
            self._first_unwritten += sum(shard.blocks)
            is_here = waiting["entry"].to_numpy() < self._first_unwritten
            self._unwritten = [waiting.filter(~is_here)]
            name = shard.name.replace(".parquet", ".records")
            data = groups_table.to_parquet(groups_table.shifted(waiting.filter(is_here), -first))
            self._put(name, data)
            self.record_files.append(File.of(name, data))

    def close(self, sheds_records: bool = False) -> PackBuilder:
        """Store the last shard. After this the builder can be pickled, joined and committed.

        With ``sheds_records`` it keeps only the records that are in no file, so that a task's result is small
        however many groups it had. `read_records` brings the others back, without any `parents`.
        """
        self._writer.end_shard()
        self._write_records()
        self.shards, self.unpacked_bytes = self._writer.shards, self._writer.unpacked_bytes
        if sheds_records:
            firsts = np.cumsum([0, *(sum(shard.blocks) for shard in self.shards)]).tolist()
            self.records, self._unread = self._unwritten, list(zip(self.record_files, firsts, strict=False))
        self.records = [groups_table.join(self.records).combine_chunks()] if self.records else []
        del self._writer, self._put, self._unwritten
        return self

    def read_records(self, store: Store) -> None:
        """Bring back the records that this builder, or one that it joined, has shed."""
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            while files := self._unread[:_FILES_AT_ONCE]:
                # Threads only fetch: each one that parsed would keep a heap of its own.
                fetched = pool.map(lambda pair: VerifiedFile(store, pair[0], use_cache=False).read(), files)
                tables = [_parsed(data, first) for data, (_, first) in zip(fetched, files, strict=True)]
                self.records.append(groups_table.compact(groups_table.join(tables)))
                del self._unread[:_FILES_AT_ONCE]

    def join(self, other: PackBuilder) -> None:
        self.records += [groups_table.shifted(table, self.entry_count) for table in other.records]
        self._unread += [(file, self.entry_count + first) for file, first in other._unread]
        self.shards += other.shards
        self.record_files += other.record_files
        self.traits |= other.traits
        self.needs |= other.needs
        self.entry_count += other.entry_count
        self.compiled_count += other.compiled_count
        self.unpacked_bytes += other.unpacked_bytes

    def commit(
        self,
        store: Store,
        spec: Spec,
        functions: Mapping[str, Callable[..., object]] | None,
        facts: dict[str, str],
        earlier: Pack | None = None,
    ) -> tuple[Pack, pa.Table]:
        """Write the groups table and then the manifest, and give the pack and that table.

        ``earlier`` is the pack that models were carried from. With ``functions`` None, its functions stay.
        """
        spec = self.traits.complete(spec)
        self.read_records(store)
        table = groups_table.in_order(self._give_up_records(), spec.keys)
        pa.default_memory_pool().release_unused()  # what comes next is not in Arrow's memory
        stored = store.list(SHARDS)
        for file in (*self.shards, *self.record_files):
            if fault := size_fault(file, stored.pop(file.name, None)):
                raise StorageError(
                    f"{file.name} was uploaded to {store}, but now {fault}. Run the job again."
                )
        store.discard(stored)  # what lost attempts left
        code = needs.Code() if spec.scoring_only else needs.gather(self.needs, functions, earlier)
        files = {GROUPS: groups_table.to_parquet(table), **code.files}
        for name, data in files.items():
            store.put(name, data)
        # A carried parent may have no record, so the table cannot count the entries.
        sizes = {
            "entries": self.entry_count,
            "compiled": self.compiled_count,
            "unpacked_bytes": self.unpacked_bytes,
        }
        manifest = Manifest(
            spec=spec,
            files=[File.of(name, data) for name, data in files.items()],
            shards=self.shards,
            records=self.record_files,
            pages=groups_table.page_starts(table, len(spec.keys)),
            counts=groups_table.counts(table, len(spec.keys)) | sizes,
            libraries=code.libraries,
            python=code.python,
            facts=facts,
        )
        store.put(MANIFEST, data := manifest.to_bytes())
        return Pack(store, manifest, digest(data)), table

    def _give_up_records(self) -> pa.Table:
        table, self.records = groups_table.join(self.records), []
        return table


def _parsed(data: bytes, first_entry: int) -> pa.Table:
    return groups_table.shifted(pq.ParquetFile(pa.py_buffer(data)).read(use_threads=False), first_entry)
