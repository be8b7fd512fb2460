"""Least squares and ridge, alone or after a scaler, for all groups of one size at once.

No estimator is built per group. One real estimator is encoded with markers for its fitted arrays, and each
group's entry is that stencil with its own numbers in their place.
"""

from __future__ import annotations

import copy
import logging
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import Pipeline

from mlflow_spark_groups.frameworks.known_attributes import known_names
from mlflow_spark_groups.training.encoder import Encoder, FailedCheck, is_sampled
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners.estimator import EstimatorLearner
from mlflow_spark_groups.training.learners.fast import array_fit, linear_solvers
from mlflow_spark_groups.training.learners.fast.shortcut import require_same
from mlflow_spark_groups.training.learners.protocol import Fit, Fitted
from mlflow_spark_groups.training.rows import Rows

logger = logging.getLogger(__name__)
MOST_VALUES = 1 << 20  # solved at once, since they are copied several times; a larger group gains nothing
# Per step, each fitted attribute with the groups along its first axis.
Attributes = list[dict[str, np.ndarray]]


def _steps(estimator: Any) -> list[Any]:
    return [step for _, step in estimator.steps] if type(estimator) is Pipeline else [estimator]


def knows(estimator: Any) -> bool:
    steps = _steps(estimator)
    if (
        not steps
        or not array_fit.knows(estimator)
        or not all(vars(s).keys() <= known_names(s) for s in steps)
    ):
        return False
    *scalers, model = steps
    if type(model) not in (LinearRegression, Ridge) or model.positive:
        return False
    if type(model) is Ridge and not (
        model.solver in ("auto", "cholesky") and isinstance(model.alpha, int | float) and model.alpha > 0
    ):
        return False
    return len(scalers) < 2 and all(type(scaler) in linear_solvers.SCALERS for scaler in scalers)


def _stacks(sizes: np.ndarray, features: int) -> Iterator[tuple[int, np.ndarray]]:
    """A number of rows, and groups of that size with at most `MOST_VALUES` values among them."""
    by_size = defaultdict(list)
    for group, size in enumerate(sizes.tolist()):
        by_size[size].append(group)
    for size, groups in by_size.items():
        if most := MOST_VALUES // (size * features):
            for start in range(0, len(groups), most):
                yield size, np.array(groups[start : start + most])


class _Stencil:
    def __init__(self, encoder: Encoder, template: Any, attributes: Attributes) -> None:
        model, random, markers = copy.deepcopy(template), np.random.default_rng(0), []
        for step, (part, fitted) in enumerate(zip(_steps(model), attributes, strict=True)):
            for name, values in fitted.items():
                if values.dtype.kind == "f":
                    marker = random.uniform(1, 2, values.shape[1:])
                    markers.append((step, name, marker.tobytes()))
                    setattr(part, name, marker[()])
                else:  # the same for all groups of this stencil
                    setattr(part, name, type(getattr(part, name))(values[0]))
        entry = encoder.encode(model)
        self._row = Fitted.of([Fit(entry)]).table
        if entry.flat is None or entry.data is None:
            raise ValueError(entry.not_compiled)
        self._blanks = (entry.flat.numbers.tobytes(), entry.data)
        self._holes = [
            [
                (step, name, blank.find(marker), len(marker))
                for step, name, marker in markers
                if marker in blank
            ]
            for blank in self._blanks
        ]

    def stamp(self, attributes: Attributes, members: np.ndarray) -> Fitted:
        count, filled = len(members), []
        for blank, holes in zip(self._blanks, self._holes, strict=True):
            filled.append(np.tile(np.frombuffer(blank, np.uint8), (count, 1)))
            for step, name, start, size in holes:
                values = np.ascontiguousarray(attributes[step][name][members]).reshape(count, -1)
                filled[-1][:, start : start + size] = values.view(np.uint8)
        numbers, data = filled[0].view(np.float64), filled[1]
        edges, zeros = np.arange(count + 1), np.zeros(count, np.int64)
        stamped = {
            "numbers": pa.ListArray.from_arrays((edges * numbers.shape[1]).astype(np.int32), numbers.ravel()),
            "model": pa.Array.from_buffers(
                pa.large_binary(), count, [None, pa.py_buffer(edges * data.shape[1]), pa.py_buffer(data)]
            ),
        }
        columns = [
            stamped[name] if name in stamped else self._row[name].take(zeros)
            for name in self._row.column_names
        ]
        return Fitted(pa.table(columns, schema=self._row.schema), np.full(count, None, object))


class Learner(array_fit.Learner):
    def __init__(self, estimator: Any, job: Job, encoder: Encoder) -> None:
        super().__init__(estimator, job, encoder)
        self._stencils: dict[tuple[int, ...], _Stencil] = {}
        self.works, self.pieces = True, 0

    def fit(self, rows: Rows) -> Fitted:
        # The first model comes from `fit`, and shows the encoder what the models give and that they compile.
        if (
            not (self.works and self.encoder.traits.outputs)
            or self.encoder.not_compiled
            or rows.truth.dtype.kind not in "fiu"
        ):
            return super().fit(rows)
        matrix, y = rows.matrix, rows.truth
        if matrix is None or matrix.dtype.char in "ef?" or y.dtype.char in "ef":  # not fitted in float64
            return super().fit(rows)
        try:
            pieces = self._stamp_all(
                rows, matrix.astype(np.float64, copy=False), y.astype(np.float64, copy=False)
            )
            self.pieces += bool(pieces)
            if pieces and is_sampled(self.pieces):
                stamped, groups = pieces[self.pieces % len(pieces)]
                require_same(self.decode(stamped, 0), EstimatorLearner.fit_group(self, rows, int(groups[0])))
        except FailedCheck:
            raise
        except Exception as error:  # `fit` either works, or gives the error that users know
            logger.info("The batched linear fit raised %r, so groups are fitted one by one.", error)
            self.works = False
            return super().fit(rows)
        rest = np.setdiff1d(
            np.arange(len(rows)), np.concatenate([[], *(groups for _, groups in pieces)]), assume_unique=True
        )
        if len(rest):
            pieces.append((super().fit(rows.select(rest)), rest))
        return Fitted.gather(pieces, len(rows))

    def _stamp_all(self, rows: Rows, matrix: np.ndarray, y: np.ndarray) -> list[tuple[Fitted, np.ndarray]]:
        pieces = []
        for size, groups in _stacks(rows.sizes, len(matrix)):
            taken = rows.starts[groups, None] + np.arange(size)
            stack = matrix.take(taken, axis=1).transpose(1, 0, 2)  # indexing would scatter a column's rows
            attributes, is_sure = linear_solvers.solve(_steps(self.estimator), stack, y[taken])
            ranks = attributes[-1].get("rank_", np.zeros(len(groups), np.int64))
            for rank in np.unique(ranks[is_sure]).tolist():
                members = np.flatnonzero(is_sure & (ranks == rank))
                if (size, rank) not in self._stencils:
                    first = [
                        {name: values[members[:1]] for name, values in step.items()} for step in attributes
                    ]
                    self._stencils[size, rank] = _Stencil(self.encoder, self._any_fit, first)
                pieces.append((self._stencils[size, rank].stamp(attributes, members), groups[members]))
        return pieces

    @cached_property
    def _any_fit(self) -> object:
        made_up = np.random.default_rng(0).normal(size=(8, len(self.features)))
        return clone(self.estimator).fit(pd.DataFrame(made_up, columns=self.features), made_up[:, 0])
