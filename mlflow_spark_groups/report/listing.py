"""The rows that the page's table and the CSV list."""

import base64
import gzip
import io
import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.report.spreadsheet import write_csv
from mlflow_spark_groups.report.summary import DIGITS, METRIC, Groups, clipped, floats

PREVIEW_ROWS = 500  # what the MLflow UI shows of a CSV
PREVIEW_BYTES = 400_000
PAGE_ROWS = 50_000
PAGE_BYTES = 3_000_000  # as base64 this is 4 MB, even if it does not compress at all
EVERY_ROW = "load_model(uri).groups has every group"


def preview_csv(groups: Groups) -> bytes:
    """The CSV: every row of a small pack, else the notable ones and a note that says so."""
    table = _listed(groups, PREVIEW_ROWS, PREVIEW_BYTES)
    if len(table) < len(groups.table):
        note = f"Only {len(table):,} of {len(groups.table):,} rows: failures, the worst and fallbacks. "
        notes = pa.array([note + EVERY_ROW] + [None] * (len(table) - 1), pa.string())
        table = table.append_column(*_distinct(["note"], table.column_names, "_"), notes)
    write_csv(table, sink := io.BytesIO())
    return sink.getvalue()


def page_data(groups: Groups) -> tuple[str, int]:
    """The page's table and its row count. It is gzipped JSON in base64, so no key can be read as markup."""
    table, columns = _listed(groups, PAGE_ROWS, PAGE_BYTES), []
    for i, (name, cells) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if i < len(groups.keys):  # the role tells page.js how to sort and show the column
            role = "key number" if _is_number(groups.table[f"key{i}"].type) else "key"
        else:
            role = "number" if _is_number(cells.type) else name
        columns.append({"name": name, "role": role, "cells": pc.cast(cells, pa.string()).to_numpy().tolist()})
    text = json.dumps(columns, separators=(",", ":"), ensure_ascii=False)
    return base64.b64encode(gzip.compress(text.encode(), 3, mtime=0)).decode(), len(table)


def every_row(groups: pa.Table, keys: list[str]) -> pa.Table:
    """The whole table, unrounded, under the names that a user knows."""
    hidden = ["entry", "fingerprint", *(f"key{i}" for i in range(len(keys)))]
    details = {name.removeprefix(METRIC): groups[name] for name in groups.column_names if name not in hidden}
    return _with_keys(keys, [groups[f"key{i}"] for i in range(len(keys))], details)


def _listed(groups: Groups, most_rows: int, most_bytes: int) -> pa.Table:
    """The notable rows that fit both limits, in key order, without columns that say nothing about them."""
    positions = groups.notable(most_rows)
    rows = groups.table.take(positions)
    shown = {
        "level": not groups.is_group.all(),
        "status": True,
        "rows": pc.count(rows["rows"]).as_py(),
        **{METRIC + name: True for name in groups.metrics},
        "fit_rows": pc.any(pc.not_equal(rows["fit_rows"], rows["rows"])).as_py(),
        "unlabelled_rows": pc.max(rows["unlabelled_rows"]).as_py(),
        "sampled": pc.any(rows["sampled"]).as_py(),
        "origin": pc.count_distinct(rows["origin"]).as_py() > 1,
        **{name: pc.count(rows[name]).as_py() for name in ("candidate", "params", "error")},
    }
    details = {name.removeprefix(METRIC): _shortened(rows[name]) for name in shown if shown[name]}
    table = _with_keys(groups.keys, groups.key_texts(positions), details)
    # Each cell also takes two quotes and a comma, and a null is written as four letters.
    sizes = sum(
        pc.binary_length(cells.cast(pa.string())).fill_null(2).to_numpy() + 3 for cells in table.columns
    )
    fitting = max(1, int(np.searchsorted(np.cumsum(sizes), most_bytes)))
    return table.take(np.argsort(positions[:fitting]))


def _shortened(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text cut short, and metrics rounded to a few significant digits but never before the point."""
    if not pa.types.is_floating(column.type):
        return clipped(column) if pa.types.is_string(column.type) else column
    values = floats(column)
    with np.errstate(divide="ignore", invalid="ignore"):
        decimals = np.nan_to_num(DIGITS - 1 - np.floor(np.log10(np.abs(values))))
    scale = 10.0 ** np.clip(decimals, 0, 22)  # larger powers of ten are not exact
    return pa.array(np.round(values * scale) / scale, from_pandas=True)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _with_keys(
    keys: list[str], values: list[pa.ChunkedArray], details: dict[str, pa.ChunkedArray]
) -> pa.Table:
    return pa.table([*values, *details.values()], [*_distinct(keys, list(details), " (key)"), *details])


def _distinct(names: list[str], taken: list[str], suffix: str) -> Iterator[str]:
    """Each name, with the suffix added until it is not taken."""
    for name in names:
        while name in taken:
            name += suffix
        taken = [*taken, name]
        yield name
