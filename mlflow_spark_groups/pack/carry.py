"""Copying entries from one pack into another, bit for bit and without unpickling."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.builder import Part, Shard, ShardWriter
from mlflow_spark_groups.pack.reader import Pack


def carry(source: Pack, records: pa.Table, scoring_only: bool = False) -> Iterator[Shard | Part]:
    """Write the entries that ``records`` point to in ``source`` into new shards."""
    part, old = Part(), records["entry"].to_numpy()
    writer, wanted = ShardWriter(part, scoring_only), np.unique(old[old >= 0])
    blocks, firsts = np.unique(source.block_of(wanted), return_index=True)
    for block, entries in zip(blocks.tolist(), np.split(wanted, firsts[1:]), strict=False):
        table = source.read_block(block).take(entries - source.block_starts[block])
        yield from writer.add(table)
    yield from writer.close()
    part.records.append(
        groups_table.replace(records, entry=np.where(old < 0, -1, np.searchsorted(wanted, old)))
    )
    yield part
