"""Groups tables for the report's tests, and readers of the rendered files."""

import csv
import io
import re

import numpy as np
import pyarrow as pa


def groups_table(count, key_count=1, **columns):
    """A table of healthy groups keyed 0, 1, 2, ...; keywords replace columns, `r2` meaning `metric:r2`."""
    rng = np.random.default_rng(0)
    rows = rng.lognormal(4, 1, count).astype("int64") + 2
    nothing = pa.nulls(count, pa.string())
    table = {f"key{i}": np.arange(count) for i in range(key_count)} | {
        "level": np.full(count, key_count, "int8"),
        "status": pa.repeat("ok", count),
        "rows": rows,
        "fit_rows": rows * 4 // 5,
        "unlabelled_rows": np.zeros(count, "int64"),
        "sampled": np.zeros(count, bool),
        "error": nothing,
        "origin": pa.repeat("fitted", count),
        "candidate": nothing,
        "params": nothing,
        "traceback": nothing,
        "not_compiled": nothing,
        "metric:r2": 1 - rng.lognormal(0, 0.6, count) / np.sqrt(rows),
        "metric:rmse": rng.lognormal(2, 1, count),
        "metric:mae": rng.lognormal(1, 1, count),
    }
    for name, values in columns.items():
        table[name if name in table or name == "test_rows" else f"metric:{name}"] = values
    return pa.table({name: values for name, values in table.items() if values is not None})


def csv_rows(files):
    return list(csv.DictReader(io.StringIO(files["groups.csv"].decode(), newline="")))


def summary(files):
    """The page's words before its table, as one line."""
    html = files["report.html"].decode().partition("<body>")[2].partition("<noscript>")[0]
    return " ".join(re.sub(r"<[^>]*>", " ", html).split())
