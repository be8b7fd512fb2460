"""Any scikit-learn transformer as steps, and the transformers that hold others."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import FunctionTransformer

from mlflow_spark_groups.compiled.program import Builder, NotCompilable, Op, Rounding
from mlflow_spark_groups.frameworks.base import Form, Table
from mlflow_spark_groups.frameworks.known_attributes import require_known
from mlflow_spark_groups.frameworks.sklearn import encoders, imputer, scalers
from mlflow_spark_groups.frameworks.sklearn.step_inputs import check_fit, operands


def compile_transformers(steps: Iterable[tuple[str, Any]], builder: Builder, table: Table) -> Table:
    """Run a pipeline's named steps, one after the other."""
    for _, step in steps:
        table = compile_transformer(step, builder, table)
    return table


def compile_transformer(step: Any, builder: Builder, table: Table) -> Table:
    if step is None or isinstance(step, str):  # "passthrough"
        return table
    kind = type(step)
    if not kind.__module__.startswith("sklearn.") or kind.__name__ not in STEPS:
        raise NotCompilable(f"{kind.__name__} has no compiled form")
    if kind.__name__ in ("Pipeline", "FunctionTransformer"):  # these need not know their inputs
        require_known(step)
    else:
        check_fit(step, table)
    return STEPS[kind.__name__](step, builder, table)


def _identity(step: FunctionTransformer, builder: Builder, table: Table) -> Table:
    """What "passthrough" becomes in a fitted ColumnTransformer."""
    if step.func is not None or step.validate:
        raise NotCompilable("FunctionTransformer runs a Python function")
    return table


def _select(joiner: ColumnTransformer, table: Table, positions: list[int]) -> Table:
    columns = tuple(table.columns[i] for i in positions)
    if table.names is not None and hasattr(joiner, "feature_names_in_"):
        return Table(columns, tuple(table.names[i] for i in positions))
    # Columns taken from an array have the dtype of the whole.
    return Table(columns, None, table.form & ~(Form.DOUBLES | Form.FLOATS) | Form.MIXED)


def _weigh(joiner: ColumnTransformer, builder: Builder, part: Table, weight: float) -> Table:
    form = part.form
    if type(weight) is not float and not (type(weight) is int and Form.FLOATS in form):
        raise NotCompilable(f"ColumnTransformer has the weight {weight!r}, which is not a Python float")
    if Form.FLOATS not in form:  # a frame, in which each column keeps a dtype of its own
        part = Table(part.columns, None, form | Form.MIXED)
    columns = builder.add(Op.MULTIPLY, operands(joiner, builder, part), weight, Rounding.BOTH)
    return Table(
        columns, None, form | Form.FLOATS | (Form.STORED_ZEROS if Form.SPARSE in form else Form.PLAIN)
    )


def _edits_input(step: Any) -> bool:
    inner = [member for _, member in getattr(step, "steps", ())]
    return getattr(step, "copy", True) is False or any(map(_edits_input, inner))


def _columns(joiner: ColumnTransformer, builder: Builder, table: Table) -> Table:
    columns: list[int] = []
    form, weights = Form.MIXED, joiner.transformer_weights or {}
    parts = [
        (name, step, positions)
        for name, step, _ in joiner.transformers_
        if step != "drop" and len(positions := joiner._transformer_to_input_indices[name])
    ]
    read = [position for _, _, positions in parts for position in positions]
    if len(set(read)) < len(read) and any(_edits_input(step) for _, step, _ in parts):
        raise NotCompilable("ColumnTransformer gives one column to several steps, and one has copy=False")
    for name, step, positions in parts:
        part = compile_transformer(step, builder, _select(joiner, table, positions))
        if weights.get(name) is not None:
            part = _weigh(joiner, builder, part, weights[name])
        columns += part.columns
        form |= part.form if part.columns else part.form & Form.SINGLES
    form = form | Form.SPARSE if joiner.sparse_output_ else form & ~(Form.SPARSE | Form.STORED_ZEROS)
    return Table(tuple(columns), None, form)


STEPS: dict[str, Callable[[Any, Builder, Table], Table]] = {
    **scalers.STEPS,
    "SimpleImputer": imputer.impute,
    "OneHotEncoder": encoders.one_hot,
    "OrdinalEncoder": encoders.ordinal,
    "Pipeline": lambda pipeline, builder, table: compile_transformers(pipeline.steps, builder, table),
    "FunctionTransformer": _identity,
    "ColumnTransformer": _columns,
}
