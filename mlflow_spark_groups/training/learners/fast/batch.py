"""The learner that fits many groups at once through a `Fitter`, and leaves the rest to ``fit``."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from sklearn.base import clone

from mlflow_spark_groups.training.encoder import Encoder, FailedCheck, is_sampled
from mlflow_spark_groups.training.failures import time_limit
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners import fast
from mlflow_spark_groups.training.learners.estimator import EstimatorLearner
from mlflow_spark_groups.training.learners.fast import array_fit, shortcut
from mlflow_spark_groups.training.learners.fast.batch_model import member
from mlflow_spark_groups.training.learners.fast.stack import Stack, stacks_of
from mlflow_spark_groups.training.learners.fast.stencil import Stencil, shape_of
from mlflow_spark_groups.training.learners.protocol import Fitted
from mlflow_spark_groups.training.rows import Rows

logger = logging.getLogger(__name__)
STENCIL_COST = 5  # in models encoded one by one
MOST_SHAPES = 1024  # that are remembered; every group may have categories of its own
# Some groups of a stack, in rising order, and their models as one (see `batch_model`).
Batch = tuple[np.ndarray, Any]


class Fitter(Protocol):
    """Made from the unfitted estimator and the `BatchLearner`."""

    saved_fits: float  # how many of scikit-learn's own small fits it spares each group, roughly

    def fit(self, stack: Stack) -> Iterator[Batch]:
        """A group that is in no batch is left to the estimator's own ``fit``."""

    def predict(self, model: Any, stack: Stack) -> np.ndarray:
        """For other rows of one batch's groups. A null stands for a row that the model may refuse."""


class Transformer(Protocol):
    """Made from the unfitted transformer."""

    def fit(self, stack: Stack) -> Iterator[Batch]: ...

    def transform(self, model: Any, stack: Stack) -> Stack:
        """For any rows of one batch's groups. NaN stands for a value that the transformer may refuse."""


class BatchLearner(array_fit.Learner):
    takes_text = True

    def __init__(self, estimator: Any, job: Job, encoder: Encoder) -> None:
        super().__init__(estimator, job, encoder)
        self._batch_fitter: Fitter | None = None
        self._takes_arrays = array_fit.knows(estimator)
        self._stencils: dict[bytes, Stencil | None] = {}
        self._shape_counts = Counter[bytes]()
        self._groups_seen, self._fit_seconds = 0, math.inf
        self.works = bool(job.spec.targets)  # a stack has a target
        self.pieces, self.batched = 0, 0

    def shortcut(self, X: np.ndarray, y: np.ndarray) -> object:
        return super().shortcut(X, y) if self._takes_arrays else None

    def fit_group(self, rows: Rows, group: int) -> Any:
        start = time.perf_counter()
        model = super().fit_group(rows, group)
        self._fit_seconds = min(self._fit_seconds, time.perf_counter() - start)
        return model

    def fit(self, rows: Rows) -> Fitted:
        self._groups_seen += len(rows)
        pieces = []
        # The first model comes from `fit`, which checks the parameters and gives any warnings about them.
        # A batch that runs over the timeout is fitted again group by group, and then only `fit` may be timed.
        if self.works and self._fit_seconds < math.inf and not (self.job.timeout and len(rows) == 1):
            try:
                pieces = self._fit_batches(rows)
            except FailedCheck:
                raise
            except Exception as error:  # `fit` either works, or gives the error that users know
                logger.info("Fitting many groups at once raised %r, so they are fitted one by one.", error)
                self.works = False
        if not pieces:
            return super().fit(rows)
        is_left = np.ones(len(rows), bool)
        is_left[np.concatenate([groups for _, groups in pieces])] = False
        if len(rest := np.flatnonzero(is_left)):
            pieces.append((super().fit(rows.select(rest)), rest))
        self.batched += len(rows) - len(rest)
        return Fitted.gather(pieces, len(rows))

    def _fit_batches(self, rows: Rows) -> list[tuple[Fitted, np.ndarray]]:
        if self._batch_fitter is None:
            self._batch_fitter = fast.find("Fitter", self.estimator)(clone(self.estimator), self)
        fitter = self._batch_fitter
        # The first check costs a fit, so wait until as much would be saved.
        if self._groups_seen * fitter.saved_fits * shortcut.SAVING < self._fit_seconds:
            return []
        pieces, singles = [], dict[int, Any]()
        for run, stack in stacks_of(rows, self.features):
            with time_limit(self.job.timeout):
                batches = [(run[groups], model) for groups, model in fitter.fit(stack) if len(groups)]
            for groups, model in batches:
                if stencil := self._stencil(rows, groups, model):
                    pieces.append((stencil.stamp(model), groups))
                else:
                    singles |= {group: member(model, i) for i, group in enumerate(groups.tolist())}
        if singles:
            fits = [self._fit_and_encode(rows, group, model) for group, model in singles.items()]
            pieces.append((Fitted.of(fits), np.array(list(singles))))
        self.pieces += bool(pieces)
        if pieces and is_sampled(self.pieces):
            fitted, groups = pieces[self.pieces % len(pieces)]
            if not fitted.errors[0]:
                ours = self.decode(fitted, 0) if fitted.models[0] is None else fitted.models[0]
                shortcut.require_same(ours, EstimatorLearner.fit_group(self, rows, int(groups[0])))
        return pieces

    def _stencil(self, rows: Rows, groups: np.ndarray, model: Any) -> Stencil | None:
        if self.encoder.not_compiled or (shape := shape_of(model)) is None:
            return None
        if len(self._shape_counts) > MOST_SHAPES:
            self._stencils, self._shape_counts = {}, Counter()
        self._shape_counts[shape] += len(groups)
        if shape not in self._stencils and self._shape_counts[shape] >= STENCIL_COST:
            # One real model shows the encoder what these give, such as their classes.
            has_failed = self._fit_and_encode(rows, int(groups[0]), member(model, 0)).error
            self._stencils[shape] = None if has_failed else Stencil.cut(self.encoder, model)
        return self._stencils.get(shape)
