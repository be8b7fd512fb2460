"""Reading a pack lazily: one page of keys, or one block of models, at a time."""

from __future__ import annotations

import copy
import json
from bisect import bisect_right
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mlflow_spark_groups.compiled.program_bank import PROGRAM_FIELDS, Bank
from mlflow_spark_groups.errors import DamagedPackError, MissingFileError
from mlflow_spark_groups.pack import cache
from mlflow_spark_groups.pack.checksums import DamagedFileError, VerifiedFile, size_fault
from mlflow_spark_groups.pack.groups_table import PAGE
from mlflow_spark_groups.pack.index import (
    BYTES_PER_KEY,
    Comparable,
    KeyIndex,
    Page,
    comparable,
    key_names,
    keys_of,
)
from mlflow_spark_groups.pack.manifest import (
    GROUPS,
    LONGEST_MANIFEST,
    MANIFEST,
    SHARDS,
    WIDENED,
    File,
    Manifest,
    digest,
)
from mlflow_spark_groups.pack.sizes import parquet_bytes
from mlflow_spark_groups.storage.store import Store

T = TypeVar("T")
FEW_KEYS = 8  # up to here keys are found page by page; more load the index of all keys
_PREFETCH = 256  # blocks: well within the disk cache
_PROGRAM = [field.name for field in PROGRAM_FIELDS]
_FETCHED_WHOLE = 32 << 20  # bytes; of a larger file, only the columns that are read are fetched


def read_manifest(store: Store, checksum: str) -> Manifest:
    try:
        data = store.read(MANIFEST, 0, LONGEST_MANIFEST + 1)
    except MissingFileError as error:
        raise DamagedFileError(MANIFEST, str(store), "is missing") from error
    if len(data) <= LONGEST_MANIFEST and digest(data) != checksum:  # `parse` refuses a longer one
        raise DamagedFileError(MANIFEST, str(store), "does not match the checksum in MLmodel")
    return Manifest.parse(data, str(store))


class Pack:
    """An open pack. It is small and picklable; what it reads lives in the process's cache."""

    def __init__(self, store: Store, manifest: Manifest, identity: str) -> None:
        self.store, self.manifest, self.spec, self.identity = store, manifest, manifest.spec, identity

    @classmethod
    def open(cls, store: Store, checksum: str) -> Pack:
        """Open a pack whose manifest has this checksum, provided that every shard is there."""
        manifest, sizes = read_manifest(store, checksum), store.list(SHARDS)
        for file in (*manifest.shards, *manifest.records):
            if fault := size_fault(file, sizes.get(file.name)):
                raise DamagedFileError(file.name, str(store), fault)
        identity = f"{checksum} {store}"
        if folder := store.local_path:  # a file that was touched since is checked again
            paths = (folder / file.name for file in (*manifest.files, *manifest.shards))
            identity += f" {sum(path.stat().st_mtime_ns for path in paths if path.exists())}"
        return cls(store, manifest, identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pack, (self.store, self.manifest, self.identity)

    def for_columns(self, present: Collection[str]) -> Pack:
        """The pack as it scores a frame of these columns: in its optional order, if they include that."""
        order = self.spec.optional_order
        return self._ordered if order and all(column.name in present for column in order) else self

    @cached_property
    def _ordered(self) -> Pack:
        spec = replace(self.spec, order_by=self.spec.optional_order, optional_order=[])
        ordered = copy.copy(self)
        ordered.spec, ordered.manifest = spec, replace(self.manifest, spec=spec)
        return ordered

    @property
    def is_local(self) -> bool:
        """Whether the shards are on a file system."""
        return self.store.local_path is not None

    def cached(self, key: Hashable, make: Callable[[], tuple[T, int]]) -> T:
        return cache.memory.get((self.identity, key), make)

    def read_file(self, name: str) -> bytes | None:
        file = self.manifest.file(name)
        return VerifiedFile(self.store, file).read() if file else None

    def _read(self, file: File, block: int | None, columns: Sequence[str] | None) -> pa.Table:
        """These columns of one row group, or of all."""
        source = VerifiedFile(self.store, file)

        def footer() -> tuple[pq.FileMetaData, int]:
            metadata = pq.read_metadata(source)
            self._check_rows(file, metadata)
            return metadata, 10 * metadata.serialized_size

        try:
            metadata = self.cached(file.name, footer)
            reader = pq.ParquetFile(source, metadata=metadata, pre_buffer=False)
            if block is None:
                self._fetch_columns(file, source, metadata, columns)
                self._check_bytes(file, source, metadata, columns)
                return reader.read(columns, use_threads=False)
            if self.store.local_path is None:
                source.fetch(*_span(metadata.row_group(block), columns))
            return reader.read_row_group(block, columns, use_threads=False)
        except pa.ArrowException as error:
            raise DamagedFileError(
                file.name, str(self.store), f"is not a table of a pack ({error})"
            ) from error

    def _fetch_columns(
        self, file: File, source: VerifiedFile, metadata: pq.FileMetaData, columns: Sequence[str] | None
    ) -> None:
        if self.store.local_path is not None:
            return
        if file.size <= _FETCHED_WHOLE:
            return source.fetch(0, file.size)
        spans = [_span(metadata.row_group(i), columns) for i in range(metadata.num_row_groups)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda span: source.fetch(*span), spans))

    def _check_rows(self, file: File, metadata: pq.FileMetaData) -> None:
        rows = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        if file.blocks and rows != file.blocks:
            raise DamagedFileError(file.name, str(self.store), "has other blocks than the manifest says")
        if file.name == GROUPS and sum(rows) != (expected := self.manifest.group_rows):
            reason = f"has {sum(rows):,} rows where the manifest says {expected:,}"
            raise DamagedFileError(file.name, str(self.store), reason)

    def _check_bytes(
        self, file: File, source: VerifiedFile, metadata: pq.FileMetaData, columns: Sequence[str] | None
    ) -> None:
        limit = cache.megabytes("TABLE", 16384)
        if (size := parquet_bytes(source, metadata, limit, columns)) > limit:
            raise DamagedPackError(
                f"{file.name} of the pack at {self.store} takes at least {-(-size >> 20):,} MB in memory, and the "
                f"limit is {limit >> 20:,} MB. Restore the file or, if the table is that large, raise "
                "MLFLOW_SPARK_GROUPS_TABLE_MB."
            )

    # Keys

    def groups(self, columns: Sequence[str] | None = None) -> pa.Table:
        return self._read(self.manifest.files[0], None, columns)

    @cached_property
    def _identity_columns(self) -> list[str]:
        return ["level", *key_names(len(self.spec.keys))]

    def index(self) -> tuple[KeyIndex, np.ndarray]:
        """The index of all keys, and each row's entry with a last -1 for the row -1."""

        def make() -> tuple[tuple[KeyIndex, np.ndarray], int]:
            table = self.groups([*self._identity_columns, "entry"])
            index = KeyIndex(table, len(self.spec.keys))
            entries = np.concatenate([*table["entry"].chunks, [-1]])
            del table
            pa.default_memory_pool().release_unused()  # a large table's, which the models will need
            return (index, entries), index.nbytes + entries.nbytes

        return self.cached("index", make)

    def rows_of(self, records: pa.Table) -> np.ndarray:
        """For each record of another groups table, the row here that has its level and key, or -1."""
        levels = self.index()[0].match(keys_of(records, len(self.spec.keys)), len(records))
        return np.array(levels)[records["level"].to_numpy(), np.arange(len(records))]

    @cached_property
    def _page_starts(self) -> list[Comparable]:
        kinds = [pa.int8(), *(key.arrow for key in self.spec.keys)]
        texts = zip(self.manifest.pages, kinds, strict=True)
        columns = [pa.array(firsts, pa.string()).cast(kind).to_pylist() for firsts, kind in texts]
        return [comparable(first) for first in zip(*columns, strict=True)]

    def _find(self, prefix: Sequence[Any]) -> tuple[int, int, int] | None:
        """The page of exactly this key or prefix, its row there, and its entry."""
        identity = comparable((len(prefix), *prefix, *[None] * (len(self.spec.keys) - len(prefix))))
        page = max(bisect_right(self._page_starts, identity) - 1, 0)

        def make() -> tuple[Page, int]:
            table = self._read(self.manifest.files[0], page, [*self._identity_columns, "entry"])
            return Page(table), BYTES_PER_KEY * len(table) * table.num_columns

        found = self.cached(("page", page), make).find(identity)
        return found and (page, *found)

    def entry_of(self, prefix: Sequence[Any]) -> int:
        """The entry for exactly this key or prefix, given as canonical Python values, or -1."""
        found = self._find(prefix)
        return found[2] if found else -1

    def record_of(self, prefix: Sequence[Any]) -> dict[str, Any] | None:
        found = self._find(prefix)
        return found and self._read(self.manifest.files[0], found[0], None).slice(found[1], 1).to_pylist()[0]

    def locate(self, keys: Sequence[pa.Array], count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each key, the entry that answers, its level and its row of the groups table; -1 where none does."""
        depths = range(len(keys), -1 if self.manifest.counts["fallbacks"] else len(keys) - 1, -1)
        if keys and count <= FEW_KEYS:
            found = [
                self._first_entry(key, depths)
                for key in zip(*[column.to_pylist() for column in keys], strict=True)
            ]
            entries, levels, rows = np.array(found, np.int64).reshape(-1, 3).T
            return entries, levels.astype(np.int32), rows
        rows, levels = np.full(count, -1), np.full(count, -1, np.int32)
        index, entry_of_row = self.index()
        matched = index.match(keys, count)
        for depth in reversed(depths):
            has_model = entry_of_row[matched[depth]] >= 0
            np.copyto(rows, matched[depth], where=has_model)
            np.copyto(levels, depth, where=has_model)
        return entry_of_row[rows], levels, rows

    def _first_entry(self, key: Sequence[Any], depths: range) -> tuple[int, int, int]:
        for depth in depths:
            page, row, entry = self._find(key[:depth]) or (0, 0, -1)
            if entry >= 0:
                return entry, depth, page * PAGE + row
        return -1, -1, -1

    def cells(self, rows: np.ndarray, columns: Sequence[str]) -> pa.Table:
        """These rows and columns of the groups table. Rows that share a page read only that page."""
        pages = rows // PAGE if len(rows) <= FEW_KEYS else rows[:0]
        page = int(pages[0]) if len(pages) and (pages == pages[0]).all() else None

        def make() -> tuple[pa.Table, int]:
            table = self._read(self.manifest.files[0], page, columns).combine_chunks()
            return table, table.nbytes

        return self.cached(("cells", page, *columns), make).take(rows - (page or 0) * PAGE)

    # Models

    @cached_property
    def _blocks(self) -> list[tuple[File, int]]:
        return [(shard, i) for shard in self.manifest.shards for i in range(len(shard.blocks))]

    @cached_property
    def block_starts(self) -> np.ndarray:
        """The first entry of each block, then the number of entries."""
        return np.cumsum(np.fromiter(chain([0], *(shard.blocks for shard in self.manifest.shards)), np.int64))

    def block_of(self, entries: Any) -> Any:
        return self.block_starts.searchsorted(entries, "right") - 1

    def read_block(self, block: int, columns: Sequence[str] | None = None) -> pa.Table:
        if block >= len(self._blocks):
            raise DamagedPackError(
                f"The groups table at {self.store} points past the last shard. Restore the pack."
            )
        shard, row_group = self._blocks[block]
        return self._read(shard, row_group, columns)

    def block(self, block: int) -> pa.Table:
        return self.cached(("block", block), lambda: (table := self.read_block(block), table.nbytes))

    def widened(self, entry: int) -> list[str]:
        """The integer and boolean columns that an entry's model was fitted on as floats."""
        block = int(self.block_of(entry))
        if self.manifest.format == 1 or WIDENED not in (table := self.block(block)).column_names:
            return []  # an edited pack may have blocks of either format
        return json.loads(table[WIDENED][entry - int(self.block_starts[block])].as_py() or "[]")

    def bank(self, block: int) -> Bank:
        def make() -> tuple[Bank, int]:
            spec = self.spec
            table, width = self.read_block(block, _PROGRAM), spec.outputs[0].width or 1
            bank = Bank(table, len(spec.program_inputs), spec.classes, width)
            return bank, bank.nbytes

        return self.cached(("bank", block), make)

    def prefetch(self, blocks: Iterable[int], programs_only: bool) -> None:
        """Download blocks side by side into the machine's cache, where each would else wait its turn."""
        if self.is_local:
            return
        kind, columns = ("bank", _PROGRAM) if programs_only else ("block", None)
        missing = [block for block in blocks if (self.identity, (kind, block)) not in cache.memory]
        if len(missing) > 1:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda block: len(self.read_block(block, columns)), missing[:_PREFETCH]))


def _span(block: pq.RowGroupMetaData, columns: Sequence[str] | None) -> tuple[int, int]:
    chunks = [block.column(i) for i in range(block.num_columns)]
    chunks = [chunk for chunk in chunks if not columns or chunk.path_in_schema.partition(".")[0] in columns]
    starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
    return min(starts), max(
        start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True)
    )
