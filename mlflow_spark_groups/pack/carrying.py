"""Copying models from one pack into a new one, bit for bit and without unpickling."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns.arrays import one_chunk
from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.builder import PackBuilder
from mlflow_spark_groups.pack.code import needs
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.shards import Put
from mlflow_spark_groups.pack.traits import Traits


def used_entries(records: pa.Table) -> np.ndarray:
    """In ascending order, the records' own entries and those that they are blended with."""
    entries = records["entry"].to_numpy()
    if "parents" in records.column_names:
        entries = np.concatenate([entries, pc.list_flatten(records["parents"]).to_numpy()])
    return np.unique(entries[entries >= 0])


def with_parents(records: pa.Table, renumber: Callable[[np.ndarray], np.ndarray]) -> pa.Table:
    """The same records, blended with the same models under new entry numbers."""
    if "parents" not in records.column_names or not len(records):
        return records
    parents = one_chunk(records["parents"])
    offsets = np.append(0, np.cumsum(parents.value_lengths().fill_null(0).to_numpy())).astype(np.int32)
    numbers = renumber(parents.flatten().to_numpy())
    return groups_table.replace(
        records, parents=pa.ListArray.from_arrays(offsets, numbers, mask=parents.is_null())
    )


def carry(
    builder: PackBuilder, records: pa.Table, copy_parts: Callable[[pa.Table], Iterable[PackBuilder]]
) -> None:
    """Add another pack's records to a closed builder, with their models and those that they are blended with.

    ``copy_parts`` cuts a table into consecutive parts, and gives the :func:`copy` of each, in that order.
    """
    used, first = used_entries(records), builder.entry_count
    # Entries keep their order, so each parent's final number is known before any task runs.
    records = with_parents(records, lambda parents: first + used.searchsorted(parents))
    # A parent whose record stays behind gets a row with nothing but its entry, so that one task copies it.
    unrecorded = pa.table({"entry": np.setdiff1d(used, records["entry"].to_numpy())})
    for part in copy_parts(groups_table.join([records, unrecorded]).sort_by("entry")) if len(records) else ():
        builder.join(part)


def copy(source: Pack, part: pa.Table, put: Put, scoring_only: bool = False) -> PackBuilder:
    """A closed builder with the entries and records of one part, which is sorted by entry."""
    builder, old = PackBuilder(put, scoring_only), part["entry"].to_numpy()
    wanted = old[old >= 0]
    blocks, firsts = np.unique(source.block_of(wanted), return_index=True)
    for block, entries in zip(blocks.tolist(), np.split(wanted, firsts[1:]), strict=False):
        table = source.read_block(block).take(entries - source.block_starts[block])
        builder.add_entries(table)
        builder.needs |= needs.of_stored(source, table["model"])
        builder.traits |= Traits.of(source.spec)
    records = groups_table.replace(part, entry=np.cumsum(old >= 0) - 1)  # those without a model come first
    builder.add_records(records.filter(records["status"].is_valid()))
    return builder.close()
