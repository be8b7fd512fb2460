"""A stream of Arrow batches, sorted by key, cut into chunks of whole groups."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.arrays import one_chunk, positions
from mlflow_spark_groups.columns.column import Column

CHUNK_ROWS, CHUNK_BYTES = 50_000, 16 << 20  # small batches are joined up to here


def mix(values: np.ndarray) -> np.ndarray:
    """Scatter the bits of uint64 values. No two give the same result."""
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        values = (values ^ (values >> np.uint64(29))) * np.uint64(factor)
    return values ^ (values >> np.uint64(32))


def shuffled(places: np.ndarray, sizes: np.ndarray, seed: int) -> np.ndarray:
    """Each row's rank in a shuffle of its group, which depends only on the seed and the rows' places."""
    lots = mix(places.astype(np.uint64) + mix(np.array([seed + 1], np.uint64)))
    ranks = np.empty(len(places), np.int64)
    ranks[np.lexsort((lots, np.repeat(np.arange(len(sizes)), sizes)))] = positions(sizes)
    return ranks


def draw(places: np.ndarray, count: np.ndarray | int, sizes: np.ndarray, seed: int) -> np.ndarray:
    """Mark ``count`` rows of each group."""
    return shuffled(places, sizes, seed) < np.repeat(np.broadcast_to(count, len(sizes)), sizes)


@dataclass
class Chunk:
    """Groups, and those of their rows that can be fitted, end to end."""

    keys: list[pa.Array]
    rows: np.ndarray  # per group, all that came
    labelled: np.ndarray  # those with a target
    sizes: np.ndarray  # those in `table`: fewer if it was sampled, and none if the group is too large
    table: pa.Table


class _OpenGroup:
    """The last group of the batches so far, which may go on in the next."""

    def __init__(self, keys: list[pa.Array], slicer: Slicer) -> None:
        self.keys, self._slicer = keys, slicer
        self._rows = self._labelled = self._bytes = self._held = 0
        self._tables: list[pa.Table] = []
        self._places: list[np.ndarray] = []

    def extend(self, table: pa.Table, rows: int) -> None:
        self._places.append(np.arange(self._labelled, self._labelled + len(table)))
        self._tables.append(table)
        self._rows, self._labelled = self._rows + rows, self._labelled + len(table)
        self._bytes, self._held = self._bytes + table.nbytes, self._held + len(table)
        if self._bytes > self._slicer.max_bytes or self._held > 2 * (self._slicer.max_rows or self._held):
            self._shrink()

    def _shrink(self) -> None:
        table = pa.concat_tables(self._tables)
        places = np.concatenate(self._places)
        most = self._slicer.max_rows
        if most and len(table) > most and self._held == len(table):
            kept = draw(places, most, np.array([len(table)]), self._slicer.seed)
            table, places = table.filter(kept), places[kept]
            self._bytes, self._held = table.nbytes, most
        if self._bytes > self._slicer.max_bytes:  # and it stays so, whatever comes
            table, places = table.schema.empty_table(), places[:0]
        self._tables, self._places = [table], [places]

    def close(self) -> Chunk:
        self._shrink()
        (table,) = self._tables
        return Chunk(
            self.keys, np.array([self._rows]), np.array([self._labelled]), np.array([len(table)]), table
        )


@dataclass(frozen=True)
class Slicer:
    keys: Sequence[Column]
    targets: Sequence[str]
    max_rows: int | None  # a larger group is sampled down to this
    max_bytes: int  # a larger group loses its rows
    seed: int

    def chunks(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Chunk]:
        last: _OpenGroup | None = None
        for table in joined(batches, CHUNK_ROWS):
            keys = [keyed.canonical(table[key.name], key) for key in self.keys]
            starts = np.flatnonzero(np.r_[True, keyed.changes(keys, len(table))])
            keys = [column.take(starts) for column in keys]
            rows = np.diff(starts, append=len(table))
            usable = np.ones(len(table), bool)
            for target in self.targets:
                usable &= ~pc.is_null(table[target], nan_is_null=True).to_numpy()
            labelled = np.add.reduceat(usable, starts, dtype=np.int64)
            table = table if usable.all() else table.filter(usable)

            head, finished = [column[:1] for column in keys], []
            if last and not all(a.equals(b) for a, b in zip(last.keys, head, strict=True)):
                finished, last = [last.close()], None
            last = last or _OpenGroup(head, self)
            last.extend(table.slice(0, labelled[0]), rows[0])
            if len(rows) > 1:
                inner = table.slice(labelled[0], labelled[1:-1].sum())
                finished += [
                    last.close(),
                    self._whole([key[1:-1] for key in keys], rows[1:-1], labelled[1:-1], inner),
                ]
                last = _OpenGroup([column[-1:] for column in keys], self)
                last.extend(table.slice(len(table) - labelled[-1]), rows[-1])
            if finished:
                yield _concatenate(finished)
        if last:
            yield last.close()

    def _whole(self, keys: list[pa.Array], rows: np.ndarray, labelled: np.ndarray, table: pa.Table) -> Chunk:
        sizes = np.minimum(labelled, self.max_rows or labelled)
        if len(table):
            sizes[sizes * (table.nbytes / len(table)) > self.max_bytes] = 0
        if sizes.sum() < len(table):
            table = table.filter(draw(positions(labelled), sizes, labelled, self.seed))
        return Chunk(keys, rows, labelled, sizes, table)


def joined(batches: Iterable[pa.RecordBatch], most_rows: int) -> Iterator[pa.Table]:
    """The same rows in fewer pieces, and none that is empty."""
    waiting: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in filter(len, batches):
        if waiting and (rows >= most_rows or size >= CHUNK_BYTES or batch.schema != waiting[0].schema):
            yield pa.Table.from_batches(waiting)
            waiting, rows, size = [], 0, 0
        waiting.append(batch)
        rows, size = rows + len(batch), size + batch.nbytes
    if waiting:
        yield pa.Table.from_batches(waiting)


def _concatenate(chunks: list[Chunk]) -> Chunk:
    keys = [
        one_chunk(pa.chunked_array(parts)) for parts in zip(*(chunk.keys for chunk in chunks), strict=True)
    ]
    rows, labelled, sizes = np.hstack([(chunk.rows, chunk.labelled, chunk.sizes) for chunk in chunks])
    return Chunk(keys, rows, labelled, sizes, pa.concat_tables(chunk.table for chunk in chunks))
