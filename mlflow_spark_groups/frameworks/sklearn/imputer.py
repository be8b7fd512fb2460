"""scikit-learn's SimpleImputer as steps."""

from __future__ import annotations

from numbers import Real

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer

from mlflow_spark_groups.compiled.program import Builder, NotCompilable, Op, Require, Rounding
from mlflow_spark_groups.frameworks.base import Form, Table
from mlflow_spark_groups.frameworks.sklearn.step_inputs import FilledText, numbers, operands


def _fill_numbers(
    imputer: SimpleImputer, builder: Builder, table: Table, kept: np.ndarray, marked: list[int]
) -> Table:
    columns = operands(imputer, builder, table)
    form = table.form & (Form.FLOATS | Form.DOUBLES)
    builder.require(columns, Require.NOT_INFINITE)
    fills = np.zeros(len(columns))
    fills[kept] = imputer.statistics_[kept].astype(getattr(imputer, "_fill_dtype", np.float64))
    # The columns that it drops are filled too, because their dtypes affect the result's.
    filled = builder.add(Op.FILL, columns, fills, Rounding.RESULT)
    made = tuple(filled[i] for i in kept)
    if marked:
        made += builder.add(Op.IS_MISSING, [columns[i] for i in marked])
        form |= Form.MIXED
    return Table(made, None, form | Form.FLOATS if imputer.strategy in ("mean", "median") else form)


def _fill_objects(
    imputer: SimpleImputer, builder: Builder, table: Table, kept: np.ndarray, marked: list[int]
) -> Table:
    columns, fills = numbers(imputer, table), imputer.statistics_
    made: list[int] = []
    for i in kept:
        if isinstance(fills[i], str):
            made.append(text := FilledText(columns[i]))
            text.word = fills[i]
        elif isinstance(fills[i], Real | np.bool_):
            made += builder.add(Op.FILL, [columns[i]], float(fills[i]))
        else:
            raise NotCompilable(f"SimpleImputer fills in a {type(fills[i]).__name__}")
    for i in marked:
        keys = [""] if isinstance(fills[i], str) else []  # a lookup reads text only if it has a word
        made.append(builder.lookup(columns[i], keys, [0] * len(keys), missing=1, unknown=0))
    return Table(tuple(made), None, Form.FLOATS | Form.DOUBLES)


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and np.isnan(value)


def impute(imputer: SimpleImputer, builder: Builder, table: Table) -> Table:
    marker, fills = imputer.missing_values, imputer.statistics_
    if marker is not pd.NA and not _is_nan(marker):
        raise NotCompilable(f"SimpleImputer has missing_values={marker!r}")
    if Form.SPARSE in table.form:
        raise NotCompilable("SimpleImputer follows a step with sparse output")
    if imputer.strategy == "constant" and _is_nan(imputer.fill_value):
        raise NotCompilable("SimpleImputer has fill_value=nan")
    kept = np.flatnonzero((fills == fills) | imputer.keep_empty_features)
    marked = imputer.indicator_.features_.tolist() if imputer.add_indicator else []
    fill = _fill_objects if imputer._fit_dtype.kind == "O" else _fill_numbers
    return fill(imputer, builder, table, kept, marked)
