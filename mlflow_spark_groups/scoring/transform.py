"""``transform``: a DataFrame plus its predictions, on pandas or on Spark."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import Column, names
from mlflow_spark_groups.columns.names import locate, quoted
from mlflow_spark_groups.engines.engine import Source
from mlflow_spark_groups.engines.spark import dataframes, pack_copies, partitioning, udfs
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.traits import PREDICTION
from mlflow_spark_groups.scoring import results
from mlflow_spark_groups.scoring.results import BOUNDS, LEVEL
from mlflow_spark_groups.scoring.routing import score

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

logger = logging.getLogger(__name__)
FEW_MODELS = 32  # calling this many once per batch costs less than a shuffle
_SQL_TYPES = {"double": "double", "float": "float", "int64": "bigint", "bool": "boolean", "string": "string"}


@dataclass(frozen=True)
class Request:
    method: str
    on_unknown: str | None
    on_error: str
    output_col: str
    whole_groups: bool | None


def transform(pack: Pack, df: Any, request: Request) -> Any:
    is_spark = dataframes.is_spark(df)
    has_levels = bool(pack.manifest.counts["fallbacks"])
    fold = str.lower if is_spark and dataframes.ignores_case(df) else str
    taken = set(map(fold, df.columns))
    # A second version that is scored beside a first finds the usual name in use.
    level = f"{request.output_col}_level" if LEVEL in taken and request.output_col != PREDICTION else LEVEL
    added = {request.output_col + side: "double" for side in BOUNDS if pack.spec.interval}
    added |= {level: "int"} if has_levels else {}  # beside the prediction, with their types in Spark
    for name in (request.output_col, *added):
        if fold(name) in taken:
            raise InputError(
                f"The data already has a column {name!r}, which would be lost. Rename or drop it, or pass "
                "another output_col."
            )
    if is_spark:
        return _on_spark(pack, df, request, added)
    scores = score(pack, df, request.method, request.on_unknown, request.on_error)
    if len(scores.outputs) == 1 and not scores.outputs[0].width:
        (prediction,) = scores.to_numpy().values()
    else:
        prediction = scores.to_arrow().to_numpy(zero_copy_only=False)
    columns = {request.output_col: prediction} | scores.bound_columns(request.output_col)
    if has_levels:
        columns[level] = pd.arrays.IntegerArray(scores.levels, scores.levels < 0)
    return df.assign(**columns)


def for_spark(pack: Pack, df: DataFrame) -> Pack:
    """The pack as it scores this frame. Raises if the frame lacks a column, or has keys of another type."""
    fold = str.lower if dataframes.ignores_case(df) else str
    present = [c.name for c in pack.spec.optional_order if fold(c.name) in map(fold, df.columns)]
    pack = pack.for_columns(present)
    locate(names(pack.spec.inputs), df.columns, dataframes.ignores_case(df))
    for key in pack.spec.keys:
        keyed.canonical(pa.array([], dataframes.arrow_type(df, key.name)), key)
    return pack


def _on_spark(pack: Pack, df: DataFrame, request: Request, added: dict[str, str]) -> DataFrame:
    outputs = results.outputs_of(pack.spec, request.method)
    results.check_on_unknown(request.on_unknown or pack.spec.on_unknown)
    results.check_on_error(request.on_error)
    pack = for_spark(pack, df)
    spec = pack.spec
    whole = request.whole_groups
    if whole is None:
        whole = spec.whole_groups if df.isStreaming else needs_whole_groups(pack)
    if whole and df.isStreaming:
        raise InputError(
            "This model needs all the rows of a group at once, and a stream never has them. Call transform "
            "inside foreachBatch, or pass whole_groups=False."
        )
    source = replace(pack_copies.for_executors(df.sparkSession, pack), pack=pack)
    arranged = df if df.isStreaming else arrange(source, df, whole)
    kinds = {request.output_col: _sql_type(outputs)} | added
    fields = ",".join(f"_{i}:{kind}" for i, kind in enumerate(kinds.values()))
    task = partial(_score_batches, source, request, whole)
    answer = udfs.call(
        arranged, task, names(spec.inputs), f"struct<{fields}>" if added else _sql_type(outputs)
    )
    scored = arranged.withColumn(request.output_col, answer)
    if added:
        answer = dataframes.column(request.output_col)
        return scored.withColumns({name: answer[f"_{i}"] for i, name in enumerate(kinds)})
    return scored


def needs_whole_groups(pack: Pack) -> bool:
    """Whether each model is to get all its group's rows at once, by default."""
    spec = pack.spec
    return bool(spec.has_predict or (spec.order_by and not spec.freq) or spec.whole_groups)


def arrange(source: Source, df: DataFrame, whole: bool) -> DataFrame:
    """Choose the plan: score rows where they are, or first bring them to their models."""
    from pyspark.sql import functions as F

    pack = source.pack
    counts, keys = pack.manifest.counts, pack.spec.keys
    uncompiled = counts["entries"] - counts["compiled"]
    # A model that did not compile is held twice: as its block, and unpickled.
    size = counts["unpacked_bytes"] * (3 if uncompiled else 1)
    fits = counts["entries"] == 1 or pack_copies.fits_in_cache(df.sparkSession, size)
    stays = fits and not whole and uncompiled <= FEW_MODELS
    logger.info(
        "Rows are scored %s.",
        "where they are" if stays else "after a shuffle by key" if fits else "after a shuffle by block",
    )
    if stays:
        return df
    tasks = max(2 * partitioning.cores(df.sparkSession), counts["unpacked_bytes"] >> 30)
    by_key = [dataframes.key_column(df, key.name) for key in keys]
    # Rows that order_by does not tell apart stay in the order in which they came, as they do in pandas.
    name = "place_" + "_" * max(map(len, df.columns))  # longer than any in use
    place = F.monotonically_increasing_id().alias(name)
    rows, within = (df.select("*", place), [*by_key, F.col(name)]) if whole else (df, [])
    if fits:
        rows = rows.repartition(tasks, *by_key) if keys else rows.repartition(1)
        order = within or by_key
        return (rows.sortWithinPartitions(*order) if order else rows).drop(name)
    located = rows.withColumn(
        f"{name}entry", udfs.call(df, partial(_locate_batches, source), names(keys), "bigint")
    )
    entry = dataframes.column(f"{name}entry")
    by_block = located.repartition(tasks, entry.bitwiseAND(-1 << 32))
    return by_block.sortWithinPartitions(entry, *within).drop(name, f"{name}entry")


def _sql_type(outputs: list[Column]) -> str:
    kinds = [f"array<{_SQL_TYPES[o.type]}>" if o.width else _SQL_TYPES[o.type] for o in outputs]
    if len(outputs) == 1:
        return kinds[0]
    fields = (f"{quoted(output.name)}:{kind}" for output, kind in zip(outputs, kinds, strict=True))
    return f"struct<{','.join(fields)}>"


def _keys(pack: Pack, table: pa.Table) -> list[pa.Array]:
    return [keyed.canonical(table[key.name], key) for key in pack.spec.keys]


def _locate_batches(source: Source, batches: Iterator[pa.Table]) -> Iterator[pa.Array]:
    pack = source.open()
    for table in batches:
        entries = pack.locate(_keys(pack, table), len(table))[0]
        yield pa.array(pack.block_of(entries) << 32 | entries)


def _score_batches(
    source: Source, request: Request, whole: bool, batches: Iterator[pa.Table]
) -> Iterator[pa.Array]:
    pack = source.open()
    for table in in_whole_groups(pack, batches) if whole else batches:
        scores = score(pack, table, request.method, request.on_unknown, request.on_error)
        fields = [scores.to_arrow(), *(pa.array(side, mask=scores.levels < 0) for side in scores.bounds)]
        fields += [scores.level_column()] if pack.manifest.counts["fallbacks"] else []
        yield (
            pa.StructArray.from_arrays(fields, [f"_{i}" for i in range(len(fields))])
            if fields[1:]
            else fields[0]
        )


def in_whole_groups(pack: Pack, batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """The same rows, cut only where the key changes."""
    join = partial(pa.concat_tables, promote_options="permissive")  # pandas UDFs' types are inferred by batch
    waiting: list[pa.Table] = []
    for table in batches:
        edge = join([waiting[-1][-1:], table]) if waiting else table
        cuts = np.flatnonzero(keyed.changes(_keys(pack, edge), len(edge))) + (0 if waiting else 1)
        if len(cuts):
            yield join([*waiting, table[: cuts[-1]]])
            waiting, table = [], table[cuts[-1] :]
        waiting.append(table)
    if waiting:
        yield join(waiting)
