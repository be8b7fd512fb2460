"""The NaN and infinities that a model refuses. MLeap has no op for that, so they go in a bundle's metadata."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import TypedDict

import numpy as np

from mlflow_spark_groups.compiled.program import REFUSE, Builder, Op, Program, Require, Step
from mlflow_spark_groups.mleap.bundle import Bundle, makers


class Refusals(TypedDict):
    """The bits of ``Require`` for each value of each input column, and for each value that the model reads."""

    inputs: dict[str, list[int]]
    features: list[int]


def refusals_of(program: Program, columns: Mapping[str, int]) -> Refusals:
    """Follow each requirement back through the steps that leave NaN or an infinity as it is."""
    rules = Counter[int]()
    for step in program.steps:
        for column in step.sources if step.op == Op.REQUIRE else ():
            rules[column] |= step.flag & Require.FINITE
    for column, (step, place) in reversed(makers(program).items()):
        if _is_precaution(step, program):
            continue
        if step.op == Op.LOOKUP and not step.words and step.values[0] == REFUSE:
            rules[step.sources[0]] |= Require.NOT_NAN
        elif step.op in (Op.AT_LEAST, Op.AT_MOST):
            rules[step.sources[place]] |= rules[column] & Require.NOT_NAN
        elif step.op == Op.FILL and not np.isnan(step.values[place]):
            rules[step.sources[place]] |= rules[column] & Require.NOT_INFINITE
        elif step.op not in (Op.IS_MISSING, Op.LOOKUP, Op.ONE_HOT):
            rules[step.sources[place]] |= rules[column]
    inputs: dict[str, list[int]] = {}
    for column, name in enumerate(Bundle(program, columns).names):
        inputs.setdefault(name, []).append(rules[column])
    return {"inputs": inputs, "features": [rules[column] for column in program.head.sources]}


def _is_precaution(step: Step, program: Program) -> bool:
    """Whether the step only hands huge numbers over to XGBoost or LightGBM, which do not refuse them."""
    if step.op == Op.TO_FLOAT32:
        return program.head.float32
    return step.op == Op.MULTIPLY and step.values[0] == 2.0**1000


def with_refusals(bundle: Bundle, refusals: Refusals) -> Bundle:
    program = bundle.program
    inputs = (rule for name in bundle.columns for rule in refusals["inputs"][name])
    rules = dict(zip(program.head.sources, refusals["features"], strict=True))
    rules |= zip(range(program.inputs), inputs, strict=True)
    builder = Builder(program.inputs, list(program.steps))
    for rule in (Require.NOT_NAN, Require.NOT_INFINITE, Require.FINITE):
        if columns := [column for column in rules if rules[column] == rule]:
            builder.require(columns, rule)
    return Bundle(replace(program, steps=tuple(builder.steps)), bundle.columns)
