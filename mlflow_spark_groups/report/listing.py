"""The rows that the page's table and the CSV list."""

import base64
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.report.groups import METRIC, Groups, clipped, floats, rounded
from mlflow_spark_groups.report.spreadsheet import write_csv

PREVIEW_ROWS = 500  # what the MLflow UI shows of a CSV
PREVIEW_BYTES = 400_000
PAGE_ROWS = 50_000
PAGE_BYTES = 3_000_000  # as base64 this is 4 MB, even if it does not compress at all
EVERY_ROW = "load_model(uri).groups has every group"


def preview_csv(groups: Groups) -> bytes:
    """The CSV: every row of a small pack, else the telling ones and a note that says so."""
    table, _ = _listed(groups, PREVIEW_ROWS, PREVIEW_BYTES)
    if len(table) < len(groups.table):
        note = f"Only {len(table):,} of {len(groups.table):,} rows: failures, the worst and fallbacks. "
        notes = pa.array([note + EVERY_ROW] + [None] * (len(table) - 1), pa.string())
        table = table.append_column(_free("note", table.column_names), notes)
    sink = pa.BufferOutputStream()
    write_csv(table, sink)
    return sink.getvalue().to_pybytes()


def page_data(groups: Groups) -> tuple[str, int]:
    """The page's table as base64 of gzipped JSON, which no key can break out of, and its row count."""
    table, roles = _listed(groups, PAGE_ROWS, PAGE_BYTES)
    columns = [
        {"name": name, "role": role, "cells": pc.cast(column, pa.string()).to_numpy().tolist()}
        for name, role, column in zip(table.column_names, roles, table.columns, strict=True)
    ]
    text = json.dumps(columns, separators=(",", ":"), ensure_ascii=False)
    return base64.b64encode(gzip.compress(text.encode(), 3, mtime=0)).decode(), len(table)


def every_row(groups: pa.Table, keys: list[str]) -> pa.Table:
    """The whole table, unrounded, under the names that a user knows."""
    hidden = ["entry", "fingerprint", *(f"key{i}" for i in range(len(keys)))]
    details = {name.removeprefix(METRIC): groups[name] for name in groups.column_names if name not in hidden}
    columns = [groups[f"key{i}"] for i in range(len(keys))] + list(details.values())
    return pa.table(columns, names=_key_names(keys, list(details)) + list(details))


def _listed(groups: Groups, most_rows: int, most_bytes: int) -> tuple[pa.Table, list[str]]:
    """The telling rows that fit both limits, in key order, and how the page treats each column."""
    positions = groups.telling(most_rows)
    details = _details(groups.table.take(positions), groups)
    columns = groups.key_texts(positions) + list(details.values())
    names = _key_names(groups.keys, list(details))
    kinds = [groups.table[f"key{i}"].type for i in range(len(names))]
    roles = ["key number" if _is_number(kind) else "key" for kind in kinds]
    roles += ["number" if _is_number(column.type) else name for name, column in details.items()]

    sizes = sum(_cell_bytes(column) for column in columns)
    fitting = max(1, int(np.searchsorted(np.cumsum(sizes), most_bytes)))
    return pa.table(columns, names=names + list(details)).take(np.argsort(positions[:fitting])), roles


def _details(rows: pa.Table, groups: Groups) -> dict[str, pa.ChunkedArray]:
    """The columns after the key, less those that say nothing about these rows."""
    says = {
        "level": not groups.is_group.all(),
        "status": True,
        "rows": pc.count(rows["rows"]).as_py(),
    }
    details = {name: rows[name] for name, shown in says.items() if shown}
    for name in groups.metrics:
        details[name] = pa.array(rounded(floats(rows[METRIC + name])), from_pandas=True)
    says = {
        "fit_rows": pc.any(pc.not_equal(rows["fit_rows"], rows["rows"])).as_py(),
        "unlabelled_rows": pc.max(rows["unlabelled_rows"]).as_py(),
        "sampled": pc.any(rows["sampled"]).as_py(),
    }
    details |= {name: rows[name] for name, shown in says.items() if shown}
    if pc.count_distinct(rows["origin"]).as_py() > 1:
        details["origin"] = clipped(rows["origin"])
    for name in ("candidate", "params", "error"):
        if pc.count(rows[name]).as_py():
            details[name] = clipped(rows[name])
    return details


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _cell_bytes(column: pa.ChunkedArray) -> np.ndarray:
    lengths = pc.fill_null(pc.binary_length(pc.cast(column, pa.string())), 2)
    return np.asarray(lengths, np.int64) + len('"",')


def _key_names(keys: list[str], taken: list[str]) -> list[str]:
    names: list[str] = []
    for key in keys:
        names.append(_free(key, names + taken, " (key)"))
    return names


def _free(name: str, taken: list[str], suffix: str = "_") -> str:
    while name in taken:
        name += suffix
    return name
