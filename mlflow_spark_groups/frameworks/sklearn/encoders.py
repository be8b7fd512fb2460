"""scikit-learn's one-hot and ordinal encoders as steps."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from mlflow_spark_groups.compiled.program import REFUSE, Builder, NotCompilable, Op, Require
from mlflow_spark_groups.frameworks.base import Form, Table
from mlflow_spark_groups.frameworks.sklearn.step_inputs import FilledText

_NO_COLUMN = -1  # the code that one-hot encodes as zeros


def look_up(
    builder: Builder,
    column: int,
    categories: list[Any],
    results: list[float],
    unknown: float,
    missing: float,
    takes_text: bool = False,
) -> int:
    """Map a column's categories to results. A NaN among the categories overrides ``missing``."""
    table: dict[Any, float] = {}
    for category, result in zip(categories, results, strict=True):
        if isinstance(category, str | int | float | np.integer | np.floating | np.bool_):
            if category == category:
                table[category] = result
            else:
                missing = result
        elif category is not None:  # rows that hold None never reach a program
            raise NotCompilable(f"a category is a {type(category).__name__}, not text or a number")
    if (
        takes_text and not table and unknown != REFUSE
    ):  # it saw only nulls, and a lookup needs a word to read text
        table[""] = unknown
    words = sum(isinstance(key, str) for key in table)
    if 0 < words < len(table):
        raise NotCompilable("a column's categories mix text and numbers")
    if isinstance(column, FilledText):
        missing = table.get(column.word, unknown)
    if not words:
        builder.require([column], Require.NOT_INFINITE)
    return builder.lookup(int(column), list(table), list(table.values()), missing, unknown)


def _categories(encoder: OneHotEncoder | OrdinalEncoder, feature: int) -> list[Any]:
    categories = encoder.categories_[feature]
    if categories.dtype.kind in "mM":  # tolist would give bare integers
        raise NotCompilable(f"{type(encoder).__name__} has dates or durations as categories")
    return categories.tolist()


def _grouping(encoder: OneHotEncoder | OrdinalEncoder, feature: int) -> np.ndarray | None:
    """Each category's code, if the infrequent ones share the last."""
    return encoder._default_to_infrequent_mappings[feature] if encoder._infrequent_enabled else None


def _form(encoder: OneHotEncoder | OrdinalEncoder) -> Form:
    dtype = np.dtype(encoder.dtype)
    if dtype.kind in "iub":
        return Form.MIXED
    if dtype not in (np.float32, np.float64):
        raise NotCompilable(f"{type(encoder).__name__} has dtype={dtype}")
    return Form.FLOATS | (Form.DOUBLES if dtype == np.float64 else Form.SINGLES)


def one_hot(encoder: OneHotEncoder, builder: Builder, table: Table) -> Table:
    made: list[int] = []
    dropped = encoder._drop_idx_after_grouping
    for i, column in enumerate(table.columns):
        categories, grouping = _categories(encoder, i), _grouping(encoder, i)
        codes = np.arange(len(categories)) if grouping is None else grouping
        place = np.arange(codes.max() + 1)  # of each code, among the columns that are kept
        if dropped is not None and dropped[i] is not None:
            place = np.where(place == dropped[i], _NO_COLUMN, place - (place > dropped[i]))
        if encoder.handle_unknown not in ("ignore", "infrequent_if_exist"):  # the encoder raises or warns
            unknown = REFUSE
        elif encoder.handle_unknown == "infrequent_if_exist" and grouping is not None:
            unknown = place[-1]
        else:
            unknown = _NO_COLUMN
        takes_text = encoder.categories_[i].dtype == object
        code = look_up(builder, column, categories, place[codes].tolist(), unknown, unknown, takes_text)
        made += builder.add(Op.ONE_HOT, [code], flag=int(place.max()) + 1)
    return Table(tuple(made), None, _form(encoder) | (Form.SPARSE if encoder.sparse_output else Form.PLAIN))


def ordinal(encoder: OrdinalEncoder, builder: Builder, table: Table) -> Table:
    made, form = [], _form(encoder)
    unknown = REFUSE
    if encoder.handle_unknown == "use_encoded_value":
        unknown = np.array(encoder.unknown_value).astype(encoder.dtype).item()
    for i, column in enumerate(table.columns):
        categories, grouping = _categories(encoder, i), _grouping(encoder, i)
        codes = np.arange(len(categories)).astype(encoder.dtype)
        if grouping is not None:
            codes[: len(grouping)] = grouping  # it leaves out NaN, the last category
        if i in encoder._missing_indices:
            codes[encoder._missing_indices[i]] = encoder.encoded_missing_value
        takes_text = encoder.categories_[i].dtype == object
        made.append(look_up(builder, column, categories, codes.tolist(), unknown, unknown, takes_text))
    return Table(tuple(made), None, form)
