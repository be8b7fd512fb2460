"""Writing a pack: shards from any number of writers, then the groups table, then the manifest."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.errors import InputError, StorageError
from mlflow_spark_groups.pack import cache, groups_table
from mlflow_spark_groups.pack.checksums import size_fault
from mlflow_spark_groups.pack.manifest import GROUPS, MANIFEST, SHARDS, WIDENED, File, Manifest, Spec, digest
from mlflow_spark_groups.storage.store import Store

BLOCK = 1 << 20  # uncompressed bytes after which a row group ends; one key reads one


class Shard(NamedTuple):
    name: str
    data: bytes


@dataclass
class Part:
    """What one writer made. ``entry`` in its records counts through its own shards."""

    records: list[pa.Table] = field(default_factory=list)
    shards: list[File] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)  # that its pickles name
    classes: set[Any] = field(default_factory=set)
    outputs: list[Column] = field(default_factory=list)
    method: str = ""  # that gave those outputs
    dependence: int = 0  # of a row's prediction on other rows: the highest `Dependence` found
    withdrawn: set[tuple[str | None, str]] = field(
        default_factory=set
    )  # a candidate, and what failed its check
    unpacked_bytes: int = 0
    warnings: dict[str, str] = field(default_factory=dict)  # of the fits, one per category
    abandoned: bool = False  # its first groups all failed, so it went no further

    @property
    def whole_groups(self) -> bool:
        return self.dependence > 0

    @property
    def entries(self) -> int:
        return sum(sum(shard.blocks) for shard in self.shards)


def merge(parts: Iterable[Part]) -> Part:
    whole, first = Part(), 0
    for part in parts:
        for table in part.records:
            entry = table["entry"].to_numpy()
            whole.records.append(groups_table.replace(table, entry=np.where(entry < 0, -1, entry + first)))
        first += part.entries
        whole.shards += part.shards
        whole.modules |= part.modules
        whole.classes |= part.classes
        whole.outputs = agree(whole.outputs, part.outputs)
        whole.method = whole.method or part.method
        whole.dependence = max(whole.dependence, part.dependence)
        whole.withdrawn |= part.withdrawn
        whole.unpacked_bytes += part.unpacked_bytes
        whole.warnings |= part.warnings
        whole.abandoned |= part.abandoned
    return whole


def agree(known: list[Column], found: list[Column]) -> list[Column]:
    """The outputs that hold what both give."""
    if not known or not found or known == found:
        return known or found
    shapes = [
        [(column.name, column.width, column.type == "string") for column in side] for side in (known, found)
    ]
    if shapes[0] != shapes[1]:
        one, other = (", ".join(f"{c.type} x {c.width or 1}" for c in side) for side in (known, found))
        raise InputError(f"Some models predict {one} and others {other}. Keep them in separate packs.")
    return [
        a if a == b else Column(a.name, "double", width=a.width) for a, b in zip(known, found, strict=True)
    ]


class ShardWriter:
    """Turns entries into shards, and holds one shard at a time."""

    def __init__(self, part: Part, scoring_only: bool) -> None:
        self._scoring_only = scoring_only
        self.count = 0  # entries so far
        self._part, self._limit = part, cache.megabytes("SHARD", 64)
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = 0
        self._blocks: list[int] = []

    def add(self, entries: pa.Table) -> Iterator[Shard]:
        """Append entries, and give each shard that they fill."""
        if WIDENED not in entries.column_names:
            entries = entries.append_column(WIDENED, pa.nulls(len(entries), pa.string()))
        if self._scoring_only:
            entries = entries.set_column(
                entries.column_names.index("model"), "model", pa.nulls(len(entries), pa.large_binary())
            )
        lengths = [
            pc.list_value_length(entries[name]).to_numpy().astype(np.int64) for name in ("code", "numbers")
        ]
        sizes = 4 * lengths[0] + 8 * lengths[1] + pc.binary_length(entries["model"]).fill_null(0).to_numpy()
        ends, start = np.concatenate([[0], np.cumsum(sizes)]), 0
        self.count += len(entries)
        self._part.unpacked_bytes += int(ends[-1])
        while start < len(entries):
            stop = min(int(np.searchsorted(ends, ends[start] + BLOCK - self._waiting_bytes)), len(entries))
            self._waiting.append(entries.slice(start, stop - start))
            self._waiting_bytes += ends[stop] - ends[start]
            start = stop
            if self._waiting_bytes >= BLOCK:
                self._write_block()
                if self._sink.tell() >= self._limit:
                    yield from self.close()

    def _write_block(self) -> None:
        block = pa.concat_tables(self._waiting)
        if not self._blocks:
            self._sink = pa.BufferOutputStream()
            self._file = pq.ParquetWriter(
                self._sink,
                block.schema,
                compression="zstd",
                use_dictionary=["kind", "classes", WIDENED],
                use_byte_stream_split=["code.list.element", "numbers.list.element"],
                write_statistics=False,
            )
        self._file.write_table(block, len(block))
        self._blocks.append(len(block))
        self._waiting, self._waiting_bytes = [], 0

    def close(self) -> Iterator[Shard]:
        if self._waiting:
            self._write_block()
        if self._blocks:
            self._file.close()
            shard = Shard(f"{SHARDS}/{uuid.uuid4().hex}.parquet", self._sink.getvalue().to_pybytes())
            self._part.shards.append(File.of(*shard, self._blocks))
            self._blocks = []
            del self._file, self._sink
            yield shard


def store_shards(stream: Iterable[Shard | Part], store: Store) -> list[Part]:
    """Upload the shards of a stream from this process, and give its parts."""
    parts = []
    for item in stream:
        if isinstance(item, Shard):
            store.put(*item)
        else:
            parts.append(item)
    return parts


@dataclass
class Draft:
    """A pack whose shards are in its store, and which lacks only its commit."""

    spec: Spec
    groups: pa.Table  # in order
    shards: Sequence[File]
    unpacked_bytes: int
    libraries: dict[str, str]
    python: str | None
    facts: dict[str, str]
    files: Mapping[str, bytes]  # a predict function, user code


def commit(store: Store, draft: Draft) -> tuple[Manifest, str]:
    """Check the winners, sweep the shards of lost attempts, and write the manifest. Gives its checksum too."""
    stored = store.list(SHARDS)
    for shard in draft.shards:
        if fault := size_fault(shard, stored.pop(shard.name, None)):
            raise StorageError(f"{shard.name} was uploaded to {store}, but now {fault}. Run the job again.")
    store.delete(stored)
    table, key_count = draft.groups, len(draft.spec.keys)
    groups_file, pages = groups_table.serialize(table, key_count)
    files = {GROUPS: groups_file, **draft.files}
    for name, data in files.items():
        store.put(name, data)
    has_model = table["entry"].to_numpy() >= 0
    is_group = table["level"].to_numpy() == key_count
    statuses = table["status"].filter(is_group).value_counts().to_pylist()
    counts = dict.fromkeys(("ok", "failed", "rejected"), 0) | {
        row["values"]: row["counts"] for row in statuses
    }
    counts |= {
        "fallbacks": int((~is_group).sum()),
        "entries": int(has_model.sum()),
        "compiled": table["not_compiled"].filter(has_model).null_count,
        "unpacked_bytes": draft.unpacked_bytes,
    }
    listed = [File.of(name, data) for name, data in files.items()]
    manifest = Manifest(
        draft.spec, listed, list(draft.shards), pages, counts, draft.libraries, draft.python, draft.facts
    )
    data = manifest.to_bytes()
    store.put(MANIFEST, data)
    return manifest, digest(data)
