"""Entries, one per model, into Parquet shards of bounded size."""

from __future__ import annotations

import uuid
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mlflow_spark_groups.pack import cache
from mlflow_spark_groups.pack.manifest import SHARDS, File

BLOCK = 1 << 20  # uncompressed bytes after which a row group ends; one key reads one
MOST_BLOCKS = 128  # in a shard, since reading one block parses a footer that describes them all
Put = Callable[[str, bytes], None]  # stores a file of the pack under its name


class ShardWriter:
    """Holds one shard at a time, and stores each as it fills."""

    def __init__(self, put: Put) -> None:
        self.shards: list[File] = []
        self.unpacked_bytes = 0
        self._put, self._limit = put, cache.megabytes("SHARD", 64)
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = 0
        self._blocks: list[int] = []

    def add(self, entries: pa.Table) -> None:
        code, numbers = (pc.list_value_length(entries[name]).to_numpy() for name in ("code", "numbers"))
        sizes = pc.binary_length(entries["model"]).fill_null(0).to_numpy() + 4 * (
            code + 2 * numbers.astype(np.int64)
        )
        ends, start = np.concatenate([[0], np.cumsum(sizes)]), 0
        self.unpacked_bytes += int(ends[-1])
        while start < len(entries):
            stop = min(int(np.searchsorted(ends, ends[start] + BLOCK - self._waiting_bytes)), len(entries))
            self._waiting.append(entries.slice(start, stop - start))
            self._waiting_bytes += ends[stop] - ends[start]
            start = stop
            if self._waiting_bytes >= BLOCK:
                self._write_block()
                if self._sink.tell() >= self._limit or len(self._blocks) == MOST_BLOCKS:
                    self.end_shard()

    def _write_block(self) -> None:
        block = pa.concat_tables(self._waiting)
        if not self._blocks:
            self._sink = pa.BufferOutputStream()
            self._file = pq.ParquetWriter(
                self._sink,
                block.schema,
                compression="zstd",
                use_dictionary=["kind", "classes"],
                use_byte_stream_split=["code.list.element", "numbers.list.element"],
                write_statistics=False,
            )
        self._file.write_table(block, len(block))
        self._blocks.append(len(block))
        self._waiting, self._waiting_bytes = [], 0

    def end_shard(self) -> None:
        if self._waiting:
            self._write_block()
        if self._blocks:
            self._file.close()
            name, data = f"{SHARDS}/{uuid.uuid4().hex}.parquet", self._sink.getvalue().to_pybytes()
            del self._file, self._sink
            self._put(name, data)
            self.shards.append(File.of(name, data, self._blocks))
            self._blocks = []
