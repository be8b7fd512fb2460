"""``forecast``: the next periods of every series, with their forecasts, on pandas or on Spark."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.columns import calendar
from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.arrays import one_chunk
from mlflow_spark_groups.columns.column import Column, names
from mlflow_spark_groups.columns.conversion import from_arrow, restore, to_floats
from mlflow_spark_groups.columns.names import locate, quoted
from mlflow_spark_groups.engines.engine import Source
from mlflow_spark_groups.engines.spark import dataframes, pack_copies, partitioning, shipping
from mlflow_spark_groups.errors import InputError, warn
from mlflow_spark_groups.internals.pandas import columns_of
from mlflow_spark_groups.pack.index import key_names, keys_of
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.traits import PREDICTION
from mlflow_spark_groups.scoring import results
from mlflow_spark_groups.scoring.forecasts import forecaster
from mlflow_spark_groups.scoring.routing import score
from mlflow_spark_groups.scoring.transform import Request, transform

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

ROWS_PER_TASK = 1 << 20


def forecast(pack: Pack, horizon: int, future: Any, spark: SparkSession | None) -> Any:
    spec = pack.spec
    if not spec.freq:
        raise InputError(
            "This pack holds no forecasters of statsforecast, Prophet or sktime, so it has no next periods. Make the "
            "rows that you want predicted, and call transform."
        )
    if isinstance(horizon, bool) or not isinstance(horizon, numbers.Integral) or horizon < 1:
        raise InputError(f"horizon is {horizon!r}. Give a number of periods, 1 or more.")
    if spec.features and future is None:
        raise InputError(
            f"The models have the regressors {names(spec.features)}. Pass their values as future."
        )
    if future is not None and not spec.features:
        raise InputError("The models have no regressors. Leave out future, or call transform on those rows.")
    if clash := set(names(spec.inputs)) & set(names(_added(pack))):
        raise InputError(
            f"The pack's column {min(clash)!r} has the name of a result. Call transform with output_col."
        )
    if len(unanswered := np.flatnonzero((series := _series(pack))["entry"].to_numpy() < 0)):
        example = keyed.describe(spec.keys, keys_of(series, len(spec.keys)), int(unanswered[0]))
        warn(f"{len(unanswered):,} series have no model or no periods, and are left out, such as {example}.")
    if future is not None and dataframes.is_spark(future):
        return _with_spark_regressors(pack, int(horizon), future, len(series))
    regressors = None if future is None else _regressors(pack, future)
    if spark is not None:
        return _on_spark(pack, spark, int(horizon), len(series), regressors, is_scored=True)
    table = _part(pack, int(horizon), regressors, True, 0, 1)
    identity = [*names(spec.keys), spec.order_by[0].name]
    table = table.take(keyed.sort_order([table[name] for name in identity]))
    frame = pd.DataFrame({name: from_arrow(table[name]) for name in table.column_names})
    if (time := spec.order_by[0]).type in ("timestamp", "instant"):
        frame[time.name] = frame[time.name].dt.as_unit(pd.array([], time.pandas_dtype).unit)
    return frame


def _series(pack: Pack) -> pa.Table:
    """Each group's key and last period, and the entry that answers for it, in the order of the entries."""

    def read() -> tuple[pa.Table, int]:
        depth = len(pack.spec.keys)
        table = pack.groups(["level", "last_period", *key_names(depth)])
        table = table.filter(table["level"].to_numpy() == depth)
        entries = pack.locate(keys_of(table, depth), len(table))[0]
        entries = np.where(table["last_period"].is_null().to_numpy(), -1, entries)
        table = table.append_column("entry", pa.array(entries)).sort_by("entry")
        return table, table.nbytes

    return pack.cached("series", read)


def _added(pack: Pack) -> list[Column]:
    level = [Column(results.LEVEL, "int32")] if pack.manifest.counts["fallbacks"] else []
    return [*results.with_bounds(pack.spec), *level]


def _part(
    pack: Pack, horizon: int, regressors: pa.Table | None, is_scored: bool, part: int, parts: int
) -> pa.Table:
    """The next periods of one of ``parts`` runs of series."""
    spec, series, time = pack.spec, _series(pack), pack.spec.order_by[0]
    series = series.slice(np.count_nonzero(series["entry"].to_numpy() < 0))
    start, end = (len(series) * edge // parts for edge in (part, part + 1))
    keys, periods = keys_of(series := series[start:end], len(spec.keys)), [np.zeros(0, np.int64)]
    entries = series["entry"].to_numpy()
    pack.prefetch(np.unique(pack.block_of(entries)).tolist(), programs_only=False)
    for row, (entry, last) in enumerate(
        zip(entries.tolist(), series["last_period"].to_pylist(), strict=True)
    ):
        if horizon > (model := forecaster(pack, entry)).farthest:
            raise InputError(
                f"horizon is {horizon:,}, and group {keyed.describe(spec.keys, keys, row)} forecasts at most "
                f"{model.farthest:,} periods. Ask for fewer."
            )
        periods.append(model.periods_after(last, horizon))
    owners = np.repeat(np.arange(len(series)), horizon)
    columns = {key.name: values.take(owners) for key, values in zip(spec.keys, keys, strict=True)}
    table = pa.table(columns | {time.name: calendar.from_ticks(np.concatenate(periods), time)})
    if not is_scored:
        return table
    scores = score(pack, table if regressors is None else _joined(pack, table, regressors), spec.method)
    for name, values in ({PREDICTION: scores.to_numpy()[PREDICTION]} | scores.bound_columns()).items():
        table = table.append_column(name, pa.array(values, from_pandas=True))
    return (
        table.append_column(results.LEVEL, scores.level_column())
        if pack.manifest.counts["fallbacks"]
        else table
    )


def _shared_keys(pack: Pack, columns: list[str], ignores_case: bool) -> list[Column]:
    """The keys that ``future`` has. Without one, its rows hold for every value of it."""
    spec, fold = pack.spec, str.lower if ignores_case else str
    locate([spec.order_by[0].name, *names(spec.features)], columns, ignores_case)
    return [key for key in spec.keys if fold(key.name) in map(fold, columns)]


def _regressors(pack: Pack, future: pd.DataFrame) -> pa.Table:
    time, keys = pack.spec.order_by[0], _shared_keys(pack, list(future.columns), False)
    given = columns_of(future)
    columns = {key.name: keyed.canonical(given[key.name], key) for key in keys}
    columns[time.name] = calendar.from_ticks(calendar.to_ticks(given[time.name], time), time)
    for column in pack.spec.features:
        columns[column.name] = pa.array(to_floats(restore(given[column.name], column)))
    return pa.table(columns)


def _joined(pack: Pack, periods: pa.Table, regressors: pa.Table) -> pa.Table:
    """Arrow's own join would not match null keys."""
    time, shared = (
        pack.spec.order_by[0],
        [name for name in periods.column_names if name in regressors.column_names],
    )
    both = pa.concat_tables([periods.select(shared), regressors.select(shared)]).combine_chunks()
    order, ids = keyed.sort_order(both.columns), np.empty(len(both), np.int64)
    ids[order] = np.cumsum(
        np.r_[0, keyed.changes([one_chunk(c.take(order)) for c in both.columns], len(both))]
    )
    wanted, given = np.split(ids, [len(periods)])
    counts, rows = np.bincount(given, minlength=len(both))[wanted], np.zeros(len(both), np.int64)
    if (odd := np.flatnonzero(counts != 1)).size:
        keys = [one_chunk(periods[key.name]) for key in pack.spec.keys]
        date = calendar.describe(calendar.to_ticks(periods[time.name], time)[odd[0]], time)
        raise InputError(
            f"future has {counts[odd[0]]} rows for {date} of group {keyed.describe(pack.spec.keys, keys, odd[0])}. "
            "Give it one for each period that is forecast."
        )
    rows[given] = np.arange(len(given))
    for name in names(pack.spec.features):
        periods = periods.append_column(name, regressors[name].take(rows[wanted]))
    return periods


def _on_spark(
    pack: Pack, spark: SparkSession, horizon: int, count: int, regressors: pa.Table | None, is_scored: bool
) -> DataFrame:
    """Each task makes the rows of the series whose models it reads, so nothing is shuffled."""
    from pyspark.sql.pandas.types import from_arrow_schema

    time = pack.spec.order_by[0]
    time = Column(time.name, "int64") if calendar.holds_integers(time) else time
    schema = pa.schema(
        (c.name, c.arrow) for c in (*pack.spec.keys, time, *(_added(pack) if is_scored else ()))
    )
    parts = min(count, max(partitioning.cores(spark), count * horizon // ROWS_PER_TASK))
    source = replace(pack_copies.for_executors(spark, pack), pack=pack)
    task = shipping.ship(
        partial(_parts, source, schema, (horizon, regressors, is_scored), parts), reports_errors=False
    )
    return spark.range(parts, numPartitions=parts).mapInArrow(
        task, from_arrow_schema(schema, prefer_timestamp_ntz=True)
    )


def _parts(
    source: Source,
    schema: pa.Schema,
    request: tuple[int, pa.Table | None, bool],
    parts: int,
    batches: Iterator[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    for part in (number for batch in batches for number in batch["id"].to_pylist()):
        yield from _part(source.open(), *request, part, parts).cast(schema).to_batches()


def _with_spark_regressors(pack: Pack, horizon: int, future: DataFrame, count: int) -> DataFrame:
    from pyspark.sql import functions as F

    time, keys = pack.spec.order_by[0], _shared_keys(pack, future.columns, dataframes.ignores_case(future))
    for key in keys:  # Spark would match 7 with "7"
        keyed.canonical(pa.array([], dataframes.arrow_type(future, key.name)), key)
    shared, regressors = [*names(keys), time.name], names(pack.spec.features)
    periods = _on_spark(pack, future.sparkSession, horizon, count, None, is_scored=False)
    # A period with several rows gets null regressors, and is refused as one with none is.
    given = future.groupBy([dataframes.key_column(future, name).alias(name) for name in shared]).agg(
        *(F.when(F.count("*") == 1, F.first(dataframes.column(name))).alias(name) for name in regressors)
    )
    is_match = reduce(
        operator.and_, (periods[quoted(name)].eqNullSafe(given[quoted(name)]) for name in shared)
    )
    rows = periods.join(given, is_match, "left").select(
        *(periods[quoted(name)] for name in periods.columns), *(given[quoted(name)] for name in regressors)
    )
    scored = transform(pack, rows, Request(pack.spec.method, None, "error", PREDICTION, None))
    return scored.select([quoted(name) for name in (*periods.columns, *names(_added(pack)))])
