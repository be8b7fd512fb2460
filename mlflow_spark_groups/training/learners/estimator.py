"""The learner for any estimator: its own ``fit``, group by group. The other learners build on it."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from mlflow_spark_groups.columns.column import names, parts_of
from mlflow_spark_groups.compiled.program_bank import Bank
from mlflow_spark_groups.errors import UnusableModelError
from mlflow_spark_groups.evaluation.metrics import Predictions
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.pack.code import pickling
from mlflow_spark_groups.pack.manifest import WIDENED
from mlflow_spark_groups.pack.traits import PREDICTION, PROBA
from mlflow_spark_groups.scoring.predictor import POINT_NAMES, Predictor
from mlflow_spark_groups.training import estimators
from mlflow_spark_groups.training.encoder import Encoder, FailedCheck
from mlflow_spark_groups.training.failures import FAILURES, describe_error, time_limit
from mlflow_spark_groups.training.fitting import Fitter
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners.protocol import Fit, Fitted
from mlflow_spark_groups.training.rows import Rows


class EstimatorLearner:
    takes_text = False  # whether a fast learner is also used if some features are not numbers

    def __init__(self, estimator: Any, job: Job, encoder: Encoder) -> None:
        self.estimator, self.job, self.encoder = estimator, job, encoder
        self.features, self._shown = names(job.spec.model_features), names(parts_of(job.spec.shown))

    @cached_property
    def _fitter(self) -> Fitter:
        return Fitter(self.estimator, self.job.spec.model_features)

    def fit_group(self, rows: Rows, group: int) -> Any:
        targets = self.job.spec.targets
        y = rows.frame(group, targets).squeeze(axis=1) if targets else None
        weights = None if rows.weights is None else rows.weights[rows.span(group)]
        with time_limit(self.job.timeout):
            return self._fitter.fit(rows.frame(group, self.features), y, weights)

    def fit(self, rows: Rows) -> Fitted:
        return Fitted.of([self._fit_and_encode(rows, group) for group in range(len(rows))])

    def _fit_and_encode(self, rows: Rows, group: int, model: Any = None) -> Fit:
        """``model`` is the group's, if it is fitted already."""
        try:
            model = self.fit_group(rows, group) if model is None else model
            entry = self.encoder.encode(model)
            with time_limit(None if entry.flat else self.job.timeout):  # the kernel may have to be compiled
                shows = frozenset() if entry.flat else rows.shows(group)
                self.encoder.learn(model, entry, lambda: [rows.frame(group, self._shown)], shows)
        except (UnusableModelError, FailedCheck):
            raise
        except FAILURES as error:
            return Fit(error=describe_error(error))
        return Fit(entry, model, rows.values.widened(rows.span(group)), getattr(model, "best_params_", None))

    def predict(self, fitted: Fitted, rows: Rows) -> Predictions | None:
        traits, truth, errors = self.encoder.traits, rows.truth, dict[int, str]()
        classify = estimators.classifies(self.estimator)
        if classify is None:
            classify = bool(traits.classes) or any(
                output.type in ("string", "bool") for output in traits.outputs[:1]
            )
        if truth.ndim > 1 if classify else truth.dtype.kind not in "fiub":
            return None
        classes = sorted(traits.classes, key=repr)
        predicted, status = self._by_kernel(fitted, rows, classes, proba=False)
        predicted = np.array(classes, object)[predicted.astype(int)] if classes else predicted
        predicted = predicted.astype(object) if classify else predicted
        self._by_models(fitted, rows, self._point, predicted, status, errors)
        found = Predictions(truth, predicted.reshape(truth.shape), classify, rows.sizes, rows.weights, errors)
        if not (classify and self.job.classes):
            return found
        probabilities, status = self._by_kernel(fitted, rows, self.job.classes, proba=True)
        self._by_models(fitted, rows, self._probabilities, probabilities, status, errors)
        return found._replace(probabilities=probabilities, classes=self.job.classes)

    def _by_kernel(
        self, fitted: Fitted, rows: Rows, classes: list[Any], proba: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """What the kernel predicts, and a status that is not 0 for the rows that it leaves to the models."""
        count, width, traits = len(rows.table), len(self.job.spec.targets), self.encoder.traits
        out, status = np.zeros((count, len(classes) if proba else width)), np.ones(count, np.int8)
        if count and all((output.width or 1) == width for output in traits.outputs):
            bank = Bank(fitted.table, len(self.job.spec.program_inputs), classes, width)
            if bank.arrays:
                inputs, status = rows.kernel_inputs[0], rows.kernel_inputs[1].copy()
                bank.score(inputs, np.arange(count), rows.starts, np.arange(len(rows)), proba, out, status)
        return out, status

    def _by_models(
        self,
        fitted: Fitted,
        rows: Rows,
        ask: Callable[[Any, Predictor, Any], np.ndarray],
        out: np.ndarray,
        status: np.ndarray,
        errors: dict[int, str],
    ) -> None:
        """Fill in ``out`` for the groups that the kernel left rows of, or else ``errors``."""
        has_failed = fitted.errors.astype(bool)
        for group in np.unique(rows.starts.searchsorted(np.flatnonzero(status), "right") - 1).tolist():
            try:
                if not has_failed[group]:
                    with time_limit(self.job.timeout):
                        out[rows.span(group)] = ask(*self._ready(fitted, rows, group))
            except UnusableModelError:
                raise
            except FAILURES as error:
                errors[group] = describe_error(error)

    def decode(self, fitted: Fitted, group: int) -> Any:
        with pickling.decoding(self.encoder.needs):
            return entries.decode(entries.from_table(fitted.table, group))

    def _ready(self, fitted: Fitted, rows: Rows, group: int) -> tuple[Any, Predictor, Any]:
        """A group's model, its predictor, and its rows as that takes them."""
        model = self.decode(fitted, group) if fitted.models[group] is None else fitted.models[group]
        predictor, span = self.encoder.predictor(model, self.features), rows.span(group)
        if predictor.takes_matrix and rows.matrix is not None:
            return model, predictor, rows.matrix[:, span].copy().T
        widened = json.loads(fitted.table[WIDENED][group].as_py() or "[]")
        return model, predictor, rows.values.frame(self._shown, span, widened)

    def _probabilities(self, model: Any, predictor: Predictor, given: Any) -> np.ndarray:
        labels = [] if self.job.spec.has_predict else entries.labels_of(model)
        if not (labels and hasattr(model, PROBA)):
            raise UnusableModelError(
                f"pool, log_loss and roc_auc need probabilities, and {type(model).__name__} gives none. Return a "
                "model with classes_ and predict_proba, or leave those out."
            )
        found = np.zeros((len(given), len(self.job.classes)))
        found[:, list(map(self.job.classes.index, labels))] = predictor(given, PROBA)[PREDICTION].reshape(
            len(found), -1
        )
        return found

    def _point(self, model: Any, predictor: Predictor, given: Any) -> np.ndarray:
        targets, count = self.job.spec.targets, len(given)
        if (point := predictor.point(given, self.encoder.method(model), targets)) is not None:
            return point
        if not self.job.options.holds_out:  # nobody asked for these metrics
            return np.full((count, len(targets)), np.nan)
        raise UnusableModelError(
            f"The model gives several values a row, and none is named as the prediction of {', '.join(targets)}, so "
            f"it cannot be measured. Name that output after the target or one of {', '.join(POINT_NAMES)}, in a "
            "DataFrame or a dict, or leave out test_size."
        )
