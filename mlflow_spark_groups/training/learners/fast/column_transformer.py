"""A ``ColumnTransformer`` whose parts are fast, pass their columns through, or drop them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer, make_column_selector

from mlflow_spark_groups.training.learners import fast
from mlflow_spark_groups.training.learners.fast.batch import Batch
from mlflow_spark_groups.training.learners.fast.batch_model import is_plain, quiet_fit, subset
from mlflow_spark_groups.training.learners.fast.shortcut import copy_with
from mlflow_spark_groups.training.learners.fast.stack import Stack


def _steps(joiner: Any) -> dict[str, Any]:
    return {name: step for name, step, _ in joiner.transformers} | {"remainder": joiner.remainder}


def knows(estimator: Any) -> bool:
    if not is_plain(estimator, ColumnTransformer) or estimator.transformer_weights or estimator.verbose:
        return False
    steps = [step for step in _steps(estimator).values() if not isinstance(step, str)]
    return (
        # A function may choose other columns for each group.
        all(not callable(c) or type(c) is make_column_selector for *_, c in estimator.transformers)
        and all(getattr(step, "copy", True) and fast.find("Transformer", step) for step in steps)
        and bool(steps)
    )


class Transformer:
    def __init__(self, estimator: Any) -> None:
        self._estimator, self._template = estimator, None
        self._transformers = {
            name: fast.find("Transformer", step)(step)
            for name, step in _steps(estimator).items()
            if not isinstance(step, str)
        }

    def _parts(self, joiner: Any) -> list[tuple[str, Any, list[int]]]:
        """The name, fitted step and input columns of each part that gives columns."""
        places = joiner._transformer_to_input_indices
        return [
            (name, step, places[name])
            for name, step, _ in joiner.transformers_
            if step != "drop" and len(places[name])
        ]

    def fit(self, stack: Stack) -> Iterator[Batch]:
        if not stack.features:
            return
        template = self._template = self._template or quiet_fit(
            self._estimator, stack.given(0), stack.y[stack.spans[0]]
        )
        parts = self._parts(template)
        passed = [place for name, _, places in parts if name not in self._transformers for place in places]
        fitted = [(name, places) for name, _, places in parts if name in self._transformers]
        if not fitted or any(stack.features[place].labels is not None for place in passed):
            return  # the result would not be float64
        for groups, steps in self._fit_parts(stack, fitted):
            transformers = [
                (name, steps.get(name, step), columns) for name, step, columns in template.transformers_
            ]
            yield from self._by_density(copy_with(template, transformers_=transformers), stack, groups)

    def _fit_parts(self, stack: Stack, parts: list[tuple[str, list[int]]]) -> Iterator[Batch]:
        """Each batch's model is a dict of steps by name."""
        (name, places), *rest = parts
        for groups, step in self._transformers[name].fit(stack.columns(places)):
            if not rest:
                yield groups, {name: step}
                continue
            for members, steps in self._fit_parts(stack.select(groups), rest):
                yield groups[members], {name: subset(step, members), **steps}

    def _by_density(self, model: Any, stack: Stack, groups: np.ndarray) -> Iterator[Batch]:
        """The result is sparse or not by the share of its cells that are stored."""
        stack = stack.select(groups)
        blocks = self._blocks(model, stack)
        edges = [0, *accumulate(len(block.X) for block in blocks.values())]
        indices = dict.fromkeys(model.output_indices_, slice(0, 0))
        indices |= {name: slice(*ends) for name, ends in zip(blocks, pairwise(edges), strict=True)}
        if not edges[-1]:
            return
        is_sparse = np.zeros(len(stack), bool)
        if any(block.layout == "sparse" for block in blocks.values()):
            stored = sum(
                stack.reduce(np.add, np.count_nonzero(block.X, axis=0))
                if block.layout == "sparse"
                else stack.sizes * len(block.X)
                for block in blocks.values()
            )
            is_sparse = stored / (stack.sizes * edges[-1]) < model.sparse_threshold
        for flag in set(is_sparse.tolist()):
            members = np.flatnonzero(is_sparse == flag)
            yield (
                groups[members],
                copy_with(subset(model, members), output_indices_=indices, sparse_output_=flag),
            )

    def _blocks(self, model: Any, stack: Stack) -> dict[str, Stack]:
        return {
            name: self._transformers[name].transform(step, stack.columns(places))
            if name in self._transformers
            else stack.columns(places)
            for name, step, places in self._parts(model)
        }

    def transform(self, model: Any, stack: Stack) -> Stack:
        blocks = self._blocks(model, stack).values()
        X = np.concatenate([block.X for block in blocks])
        if model.sparse_output_:
            return stack.transformed(X, "sparse")
        # As `np.hstack` decides. A single column has no layout of its own.
        layouts = {block.layout for block in blocks if len(block.X) > 1}
        return stack.transformed(X, "F" if layouts == {"F"} else "C")
