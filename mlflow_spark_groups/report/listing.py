"""The rows that the page's table and the CSV list."""

import base64
import gzip
import io
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.evaluation.standing import NAIVE, PARENT
from mlflow_spark_groups.pack.groups_table import METRIC
from mlflow_spark_groups.report.ranking import Ranking
from mlflow_spark_groups.report.spreadsheet import write_csv
from mlflow_spark_groups.report.summary import COMPARISONS, Groups, better, floats
from mlflow_spark_groups.report.text import DIGITS, LONGEST_ERROR, LONGEST_TEXT, clipped

PREVIEW_ROWS = 500  # what the MLflow UI shows of a CSV
PREVIEW_BYTES = 400_000
PAGE_ROWS = 50_000
PAGE_BYTES = 3_000_000  # as base64 this is 4 MB, even if it does not compress at all
EVERY_ROW = "load_model(uri).groups has every group"
SHARE = "error_share"
# Text that the MLflow UI's CSV preview reads as a number, a boolean or a date, and writes back in another way.
_RETYPED = r"^(\s*-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*|TRUE|FALSE|\d{4}-\d\d-\d\dT.*)$"
_PLAIN_INTEGER = r"^(0|-?[1-9]\d*)$"


class Listing(NamedTuple):
    """The page's table."""

    data: str  # gzipped JSON in base64, so that no key can be read as markup
    rows: int
    failures: int  # of those, the ones that failed or kept an earlier model
    filters: list[str]  # in the order of their bits in each row's tag


def preview_csv(ranking: Ranking, notable: np.ndarray) -> bytes:
    """The CSV: every row of a small pack, else the notable ones and a note that says so."""
    groups, positions = ranking.groups, notable[:PREVIEW_ROWS]
    table = _listed(ranking, positions)
    if any(_is_retyped(groups, i, table.column(i)) for i in range(len(groups.keys))):
        table = _led_by_labels(table, groups.keys)
    table = table[: _fitting(table.columns, PREVIEW_BYTES)]
    if len(table) == len(groups.table):
        table = table.take(np.argsort(positions))
    else:  # the note comes first, as the preview has room for only a few columns
        note = f"Only {len(table):,} of {len(groups.table):,} rows: failures, the worst and fallbacks. "
        notes = pa.array([note + EVERY_ROW] + [None] * (len(table) - 1), pa.string())
        table = table.add_column(0, *_distinct(["note"], table.column_names, "_"), notes)
    write_csv(table, sink := io.BytesIO())
    return sink.getvalue()


def _is_retyped(groups: Groups, key: int, texts: pa.ChunkedArray) -> bool:
    changes = pc.and_not(*(pc.match_substring_regex(texts, form) for form in (_RETYPED, _PLAIN_INTEGER)))
    return not _is_number(groups.table[f"key{key}"].type) and bool(pc.any(changes).as_py())


def _led_by_labels(table: pa.Table, keys: list[str]) -> pa.Table:
    """Begin with a column like ``store=007``, which stays text. The key columns, for programs, go to the end."""
    pairs = [
        pc.binary_join_element_wise(name, table.column(i).fill_null("(null)"), "=")
        for i, name in enumerate(keys)
    ]
    table = table.select([*range(len(keys), table.num_columns), *range(len(keys))])
    labels = pc.binary_join_element_wise(*pairs, ", ")
    return table.add_column(0, *_distinct(["group"], table.column_names, "_"), labels)


def page_table(ranking: Ranking, notable: np.ndarray) -> Listing:
    groups, table = ranking.groups, _listed(ranking, notable)
    # A text that many rows share, such as an error, is written once, so that far more failures fit.
    shared = {
        name: table[name].dictionary_encode().combine_chunks()
        for name in table.column_names[len(groups.keys) :]
        if table[name].type == pa.string()
    }
    count = _fitting([shared.get(name, table[name]) for name in table.column_names], PAGE_BYTES)
    order = np.argsort(notable[:count])
    positions, columns = notable[order], []
    for i, name in enumerate(table.column_names):
        column: dict[str, Any] = {"name": name, "role": _role(groups, i, name, table[name].type)}
        if name in shared:
            codes = shared[name].indices.take(order).fill_null(-1).to_numpy()
            texts = shared[name].dictionary[: codes.max(initial=-1) + 1]
            column |= {"texts": texts.to_pylist(), "cells": codes.tolist()}
        else:
            column["cells"] = table[name].take(order).cast(pa.string()).to_numpy().tolist()
        if column["role"] == "number":  # a first click sorts the worst, or the largest, to the top
            own = next(
                (m for m in groups.own_metrics for kind in ("", *COMPARISONS) if kind + m == name), None
            )
            column["better"] = better(own) if own else "lower"
        columns.append(column)
    filters = {label: rows[positions] for label, rows in _filters(groups) if rows.any()}
    tags = sum((rows.astype(int) << bit for bit, rows in enumerate(filters.values())), np.zeros(count, int))
    content = {
        "columns": columns,
        "tags": tags.tolist(),
        "fallbacks": np.flatnonzero(~groups.is_group[positions]).tolist(),
        "kept": np.flatnonzero(groups.is_kept[positions]).tolist(),
    }
    text = json.dumps(content, separators=(",", ":"), ensure_ascii=False)
    data = base64.b64encode(gzip.compress(text.encode(), 3, mtime=0)).decode()
    return Listing(
        data, count, int((groups.status["failed"] | groups.is_kept)[positions].sum()), list(filters)
    )


def _role(groups: Groups, index: int, name: str, kind: pa.DataType) -> str:
    """Tells page.js how to sort and show a column."""
    if index < len(groups.keys):
        return "key number" if _is_number(groups.table[f"key{index}"].type) else "key"
    return "share number" if name == SHARE else "number" if _is_number(kind) else name


def _filters(groups: Groups) -> Iterator[tuple[str, np.ndarray]]:
    yield from groups.status.items()
    yield "kept", groups.is_kept
    yield "with an error", groups.failing
    if groups.is_kept.any() or groups.where("origin", "carried").any():
        yield from ((origin, groups.where("origin", origin)) for origin in ("fitted", "carried"))
    for kind, label in ((PARENT, "worse than parent"), (NAIVE, "worse than naive")):
        if kind + groups.headline in groups.metrics:
            yield label, np.greater(*groups.against(kind))


def every_row(groups: pa.Table, keys: list[str]) -> pa.Table:
    """The whole table, unrounded, under the names that a user knows. A CSV could not hold its lists."""
    hidden = ["entry", "fingerprint", *(f"key{i}" for i in range(len(keys)))]
    hidden += [field.name for field in groups.schema if pa.types.is_nested(field.type)]
    details = {name.removeprefix(METRIC): groups[name] for name in groups.column_names if name not in hidden}
    return _with_keys(keys, [groups[f"key{i}"] for i in range(len(keys))], details)


def _listed(ranking: Ranking, positions: np.ndarray) -> pa.Table:
    """These rows, with what matters most on the left, and without columns that say nothing about them."""
    groups = ranking.groups
    metrics = [*(kind + groups.headline for kind in ("", *COMPARISONS)), *groups.own_metrics]
    names = ["status", "rows", SHARE, *(METRIC + name for name in dict.fromkeys(metrics))]
    names += ["own_weight", "half_width", "candidate", "origin", "level", "test_rows", "fit_rows"]
    names += ["unlabelled_rows", "sampled", "params", "error"]
    rows = groups.take([name for name in names if name in groups.table.column_names], positions)
    rows = rows.append_column(SHARE, pa.array(ranking.shares(positions), from_pandas=True))
    says_something = {name: pc.count(rows[name]).as_py() for name in rows.column_names} | {
        "status": True,
        "level": not groups.is_group.all(),
        "fit_rows": pc.any(pc.not_equal(rows["fit_rows"], rows["rows"])).as_py(),
        "unlabelled_rows": pc.max(rows["unlabelled_rows"]).as_py(),
        "sampled": pc.any(rows["sampled"]).as_py(),
        "origin": pc.count_distinct(groups.table["origin"]).as_py() > 1,
    }
    details = {
        name.removeprefix(METRIC): _shortened(rows[name], LONGEST_ERROR if name == "error" else LONGEST_TEXT)
        for name in names
        if says_something.get(name)
    }
    return _with_keys(groups.keys, groups.key_texts(positions), details)


def _fitting(columns: list[pa.Array], most_bytes: int) -> int:
    """How many of the first rows fit. A dictionary's text counts where it first occurs."""
    sizes = np.zeros(len(columns[0]), int)
    for column in columns:
        if pa.types.is_dictionary(column.type):
            codes, firsts = np.unique(column.indices.fill_null(-1), return_index=True)
            sizes[firsts[codes >= 0]] += pc.binary_length(column.dictionary).to_numpy() + 3
            sizes += len(str(len(codes))) + 1
        else:  # each cell also takes two quotes and a comma, and a null is written as four letters
            sizes += pc.binary_length(column.cast(pa.string())).fill_null(2).to_numpy() + 3
    return min(len(sizes), max(1, int(np.searchsorted(np.cumsum(sizes), most_bytes))))


def _shortened(column: pa.ChunkedArray, length: int) -> pa.ChunkedArray:
    """Text cut short, and metrics rounded to a few significant digits but never before the point."""
    if not pa.types.is_floating(column.type):
        return clipped(column, length) if pa.types.is_string(column.type) else column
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
