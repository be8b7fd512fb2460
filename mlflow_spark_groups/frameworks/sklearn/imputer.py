"""scikit-learn's SimpleImputer as steps."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from mlflow_spark_groups.compiled.program import Builder, NotCompilable, Op, Require, Rounding
from mlflow_spark_groups.frameworks.base import Table
from mlflow_spark_groups.frameworks.sklearn.step_inputs import (
    FilledText,
    Form,
    form_of,
    numbers,
    operands,
    output,
)


def _fill_numbers(imputer: Any, builder: Builder, table: Table, kept: np.ndarray, marked: Any) -> Table:
    columns = operands(imputer, builder, table)
    form = form_of(table) & (Form.FLOATS | Form.DOUBLES)
    builder.require(columns, Require.NOT_INFINITE)
    fills = np.zeros(len(columns))
    fills[kept] = imputer.statistics_[kept].astype(getattr(imputer, "_fill_dtype", np.float64))
    # The columns that it drops are filled too, since they have a say in the dtype.
    filled = builder.add(Op.FILL, columns, fills, Rounding.RESULT)
    made = tuple(filled[i] for i in kept)
    if len(marked):
        made += builder.add(Op.IS_MISSING, [columns[i] for i in marked])
        form |= Form.MIXED
    return output(made, form | Form.FLOATS if imputer.strategy in ("mean", "median") else form)


def _fill_objects(imputer: Any, builder: Builder, table: Table, kept: np.ndarray, marked: Any) -> Table:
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
    return output(tuple(made), Form.FLOATS | Form.DOUBLES)


def _impute(imputer: Any, builder: Builder, table: Table) -> Table:
    marker, fills = imputer.missing_values, imputer.statistics_
    if marker is not pd.NA and not (isinstance(marker, float) and np.isnan(marker)):
        raise NotCompilable(f"SimpleImputer has missing_values={marker!r}")
    if Form.SPARSE in form_of(table):
        raise NotCompilable("SimpleImputer follows a step with sparse output")
    if (
        imputer.strategy == "constant"
        and isinstance(imputer.fill_value, float)
        and np.isnan(imputer.fill_value)
    ):
        raise NotCompilable("SimpleImputer has fill_value=nan")
    kept = np.flatnonzero((fills == fills) | imputer.keep_empty_features)
    marked = imputer.indicator_.features_ if imputer.add_indicator else ()
    fill = _fill_objects if imputer._fit_dtype.kind == "O" else _fill_numbers
    return fill(imputer, builder, table, kept, marked)


STEPS: dict[str, Callable[[Any, Builder, Table], Table]] = {"SimpleImputer": _impute}
