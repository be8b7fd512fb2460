"""Training on a pandas DataFrame, in this process."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from tqdm.auto import tqdm

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.arrays import positions
from mlflow_spark_groups.columns.chunks import CHUNK_ROWS
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.columns.conversion import dense_vectors
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack import carry as carrying
from mlflow_spark_groups.pack.builder import Part, store_shards
from mlflow_spark_groups.training.job import NO_ROWS, Job, Roles
from mlflow_spark_groups.training.task import fit_stream


def prepare(df: pd.DataFrame, roles: Roles) -> tuple[pa.Table, pa.Schema, dict[str, Any]]:
    """The columns in use, their types, and their dtypes."""
    if df.empty:
        raise InputError(NO_ROWS)
    used = df[roles.used]
    for name in roles.features:
        if (
            used[name].dtype == object
            and (cells := dense_vectors(given := used[name].to_numpy())) is not given
        ):
            used = used.assign(**{name: cells})
    for name in roles.keys:
        keyed.to_arrow(used[name], name)
    try:
        table = pa.Table.from_pandas(used, preserve_index=False).combine_chunks()
    except pa.ArrowException as error:
        raise InputError(
            f"A column mixes types: {'; '.join(map(str, error.args))}. Give it one type."
        ) from error
    return table.replace_schema_metadata(), table.schema, dict(used.dtypes)


def array_length(table: pa.Table, name: str) -> int | None:
    return pc.first(pc.list_value_length(table[name])).as_py()


def is_binary(table: pa.Table, target: str) -> bool:
    return set(keyed.to_arrow(table[target], target).unique().to_pylist()) <= {0, 1, None}


def distinct_keys(table: pa.Table, keys: list[Column]) -> list[pa.Array]:
    return [keyed.canonical(table[key.name], key) for key in keys]  # repeats do no harm


def fit_level(table: pa.Table, job: Job, level: int) -> list[Part]:
    assert job.store is not None
    keys = [keyed.canonical(table[key.name], key) for key in job.spec.keys[:level]]
    order = keyed.sort_order(keys) if keys else np.arange(len(table))
    starts = np.flatnonzero(np.r_[True, keyed.changes([key.take(order) for key in keys], len(table))])
    shuffled = np.random.default_rng(0).permutation(len(starts))
    sizes = np.diff(starts, append=len(table))[shuffled]
    order = order[np.repeat(starts[shuffled], sizes) + positions(sizes)]
    pieces = (table.take(order[start : start + CHUNK_ROWS]) for start in range(0, len(order), CHUNK_ROWS))
    batches = (batch for piece in pieces for batch in piece.to_batches())
    with tqdm(
        desc=job.label(level), total=len(table), unit="row", unit_scale=True, disable=not job.progress
    ) as bar:
        return store_shards(fit_stream(batches, job, level, True, bar.update), job.store)


def carry(table: pa.Table, job: Job, records: pa.Table) -> list[Part]:
    assert job.store is not None and job.base is not None
    return store_shards(carrying.carry(job.base.pack, records), job.store)
