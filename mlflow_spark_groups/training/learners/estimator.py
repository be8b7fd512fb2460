"""Fitting one candidate on some groups with its own ``fit``, and predicting with the results."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import clone

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.columns.arrays import one_chunk
from mlflow_spark_groups.columns.column import Column, names, parts_of
from mlflow_spark_groups.compiled.bank import Bank
from mlflow_spark_groups.errors import UnusableModelError
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.frameworks.verification import disagreement
from mlflow_spark_groups.pack.builder import Part, agree
from mlflow_spark_groups.scoring.dependence import Dependence, dependence_of, later_rows
from mlflow_spark_groups.scoring.predictor import (
    MISMATCH,
    POINT_NAMES,
    PREDICTION,
    Predictor,
    describe_outputs,
    veto,
)
from mlflow_spark_groups.scoring.results import PROBA
from mlflow_spark_groups.training import estimators
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.masking import mask
from mlflow_spark_groups.training.rows import Rows

NO_ENTRY = entries.Entry("pickle", None, (), b"")
LONGEST_ERROR = 500
COMPILED_FORM, FAST_FIT = "compiled form", "fast fit"  # what a failed check withdraws
FEW_ROWS = 32


def is_sampled(count: int) -> bool:
    """The 1st, 8th, 64th... model of a task is looked at closely."""
    return count.bit_count() == 1 and count.bit_length() % 3 == 1


def describe_error(error: BaseException) -> str:
    return (
        f"{type(error).__name__}: {' '.join(str(error).split())}"[:LONGEST_ERROR]
        .encode(errors="replace")
        .decode()
    )


def candidate_errors(errors: Mapping[Any, str]) -> str | None:
    """The ``error`` of a group that has a model although some candidates failed."""
    return " ".join(f"Candidate {name!r} failed: {error}" for name, error in errors.items()) or None


@dataclass
class Fitted:
    """One row of ``table`` per group; the dicts hold only the groups that have something to say."""

    table: pa.Table
    models: dict[int, Any] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    not_compiled: dict[int, str] = field(default_factory=dict)
    params: dict[int, str] = field(default_factory=dict)
    widened: dict[int, list[str]] = field(default_factory=dict)
    predicted: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def gather(cls, pieces: Sequence[tuple[Fitted, np.ndarray]], count: int) -> Fitted:
        """Each piece's row ``i`` becomes group ``groups[i]``, or is left out for -1. Later pieces win."""
        place, first = np.zeros(count, np.int64), 0
        for piece, groups in pieces:
            place[groups[groups >= 0]] = first + np.flatnonzero(groups >= 0)
            first += len(piece.table)
        table = pa.concat_tables(piece.table for piece, _ in pieces)
        whole = cls(table if np.array_equal(place, np.arange(len(table))) else table.take(place))
        first = 0
        for piece, groups in pieces:
            for name in ("models", "errors", "not_compiled", "params", "widened"):
                notes = getattr(piece, name).items()
                getattr(whole, name).update(
                    (int(groups[i]), v) for i, v in notes if groups[i] >= 0 and place[groups[i]] == first + i
                )
            first += len(piece.table)
        return whole


class Fitter:
    """Serves one task, and notes in its ``part`` what the pack has to know about the models."""

    def __init__(self, estimator: Any, job: Job, part: Part) -> None:
        self.estimator, self.job, self.part = estimator, job, part
        self.name = next(name for name, candidate in job.candidates.items() if candidate is estimator)
        self.features, self._shown = names(job.spec.model_features), names(parts_of(job.spec.shown))
        self.classifies = estimators.classifies(estimator)
        self.veto = MISMATCH if (self.name, COMPILED_FORM) in job.withdrawn else veto(job.spec)
        self._count = self._largest = 0  # models so far, and the rows of the largest that was inspected
        self.predicts_its_past = not job.spec.whole_groups

    def withdraw(self, what: str) -> None:
        self.part.withdrawn.add((self.name, what))

    def fit_group(self, rows: Rows, group: int) -> Any:
        job = self.job
        if estimators.is_function(self.estimator):
            model = self.estimator(rows.frame(group, names(parts_of(job.columns))))
            if model is None:
                raise ValueError("the fit function returned None; return the model")
            return model
        targets = rows.frame(group, job.spec.targets)
        weights = (
            {}
            if rows.weights is None
            else {estimators.weight_parameter(self.estimator): rows.weights[rows.span(group)]}
        )
        model = clone(self.estimator, safe=False)
        model.fit(
            rows.frame(group, self.features),
            targets.iloc[:, 0] if targets.shape[1] == 1 else targets,
            **weights,
        )
        return model

    def fit(self, rows: Rows) -> Fitted:
        return self._fit_each(rows, None)

    def fit_for(self, rows: Rows, judged: Rows | None) -> Fitted:
        """Fit models that will be measured on ``judged``."""
        if estimators.is_function(
            self.estimator
        ):  # it may return one object again and again, so predict at once
            return self._fit_each(rows, judged)
        fitted = self.fit(rows)
        if rows.values.misfits:
            fitted.widened = {group: rows.values.widened(rows.span(group)) for group in range(len(rows))}
        return fitted

    def _fit_each(self, rows: Rows, judged: Rows | None) -> Fitted:
        made, fitted = [], Fitted(entries.ENTRY_SCHEMA.empty_table())
        for group in range(len(rows)):
            try:
                model = fitted.models[group] = self.fit_group(rows, group)
                fitted.widened[group] = rows.values.widened(rows.span(group))
                entry = self.encode(model)
                self._count += 1
                # Only a long enough group shows a long lag.
                is_larger = rows.sizes[group] > 2 * self._largest and not entry.flat
                if is_sampled(self._count) or is_larger or not self.part.outputs:
                    self._inspect(model, entry, rows, group)
                elif self.job.spec.method not in (
                    "",
                    "predict",
                    PROBA,
                ):  # such as transform, whose width may vary
                    self._note_outputs(
                        self._answers(model, rows.frame(group, self._shown)[:FEW_ROWS])[1], entry, rows
                    )
                if (
                    judged is not None
                    and judged.sizes[group]
                    and (judged is not rows or self.predicts_its_past)
                ):
                    fitted.predicted[group] = self._own_prediction(fitted, judged, group)
            except UnusableModelError:
                raise
            except Exception as error:
                fitted.errors[group], entry = describe_error(error), NO_ENTRY
            else:
                if entry.not_compiled:
                    fitted.not_compiled[group] = entry.not_compiled
                if hasattr(model, "best_params_"):
                    fitted.params[group] = json.dumps(
                        mask(model.best_params_), default=_plain, sort_keys=True
                    )
            made.append(entry)
        fitted.table = entries.to_table(made)
        return fitted

    def encode(self, model: Any) -> entries.Entry:
        spec = self.job.spec
        entry = entries.encode(model, spec.program_inputs, self.part.modules, veto=self.veto)
        if spec.scoring_only and entry.not_compiled:
            raise entries.must_compile(entry.not_compiled)
        return entry._replace(classes=()) if spec.has_predict else entry

    def _method(self, model: Any) -> str:
        chosen = self.job.spec.method
        return frameworks.of(model).default_method if chosen in ("", PROBA) else chosen

    def _answers(self, model: Any, rows: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
        """Rows that the model predicts for, and its answers. A forecaster may answer only for later periods."""
        predictor, method, spec = Predictor.of(model, self.job.settings), self._method(model), self.job.spec
        self.part.method = method
        try:
            return rows, predictor(rows.copy(), method)
        except Exception as error:
            if not spec.order_by or spec.order_by[0].name not in rows:
                raise
            later = later_rows(rows, spec.order_by[0].name)
            try:
                answers = {PREDICTION: np.zeros(0)} if later is None else predictor(later.copy(), method)
            except Exception:
                raise error from None
            self.predicts_its_past = False
            return rows[:0] if later is None else later, answers

    def _note_outputs(self, answers: dict[str, np.ndarray], entry: entries.Entry, rows: Rows) -> None:
        outputs = describe_outputs(answers)
        if self.classifies is None:
            self.classifies = bool(entry.classes) or outputs[0].type in ("string", "bool")
        if not self.classifies and (
            entry.flat
            or (outputs[0].type == "int64" and self.job.spec.targets and rows.truth.dtype.kind == "f")
        ):
            outputs = [Column(output.name, "double", width=output.width) for output in outputs]
        self.part.outputs = agree(self.part.outputs, outputs)

    def _inspect(self, model: Any, entry: entries.Entry, rows: Rows, group: int) -> None:
        """Learn what the model gives and whether rows affect each other, and check its compiled form."""
        predictor = Predictor.of(model, self.job.settings)
        frame, may_depend = (
            rows.frame(group, self._shown),
            not entry.flat and predictor.may_depend_on_other_rows,
        )
        self._largest = max(self._largest, len(frame))
        sample, answers = self._answers(
            model, frame if may_depend and not predictor.takes_columns else frame[:FEW_ROWS]
        )
        if self.job.spec.method == PROBA:
            predictor(sample[:FEW_ROWS].copy(), PROBA)
        self._note_outputs(answers, entry, rows)
        if may_depend and self.part.dependence < Dependence.ORDER:
            predict = partial(predictor, method=self._method(model))
            self.part.dependence = max(
                self.part.dependence, dependence_of(predict, sample, answers, bool(self.job.order_by))
            )
        if disagreement(model, entry, self.job.spec.program_inputs, frame):
            self.withdraw(COMPILED_FORM)

    def predict(self, fitted: Fitted, rows: Rows) -> np.ndarray:
        """Like ``rows.truth``. A group that cannot predict fails."""
        width, truth = len(self.job.spec.targets), rows.truth
        classes = sorted(labels_in(fitted.table), key=repr)
        out, status = np.zeros((len(truth), width)), np.ones(len(truth), np.int8)
        if self.part.outputs and (self.part.outputs[0].width or 1) == width:
            bank = Bank(fitted.table, len(self.job.spec.program_inputs), classes, width)
            if bank.arrays and len(truth):
                inputs, status = rows.inputs[0], rows.inputs[1].copy()
                bank.score(
                    inputs, np.arange(len(truth)), rows.starts, np.arange(len(rows)), False, out, status
                )
        if classes:
            predicted = np.array(classes, object)[out.astype(int)]
        else:
            predicted = out.astype(object) if self.classifies else out
        for group in np.unique(rows.starts.searchsorted(np.flatnonzero(status), "right") - 1).tolist():
            if group not in fitted.errors:
                try:
                    known = fitted.predicted.get(group)
                    predicted[rows.span(group)] = (
                        self._own_prediction(fitted, rows, group) if known is None else known
                    )
                except UnusableModelError:
                    raise
                except Exception as error:
                    fitted.errors[group] = describe_error(error)
        return predicted.reshape(truth.shape)

    def _own_prediction(self, fitted: Fitted, rows: Rows, group: int) -> np.ndarray:
        model = (
            fitted.models[group]
            if group in fitted.models
            else entries.decode(entries.from_table(fitted.table, group))
        )
        predictor = Predictor.of(model, self.job.settings, features=self.features)
        span, targets, widened = rows.span(group), self.job.spec.targets, fitted.widened.get(group, [])
        if predictor.bare is not None and rows.matrix is not None:
            given = rows.matrix[:, span].copy().T
        else:
            given = rows.values.frame(self._shown, span, widened)
        if (point := predictor.point(given, self._method(model), targets)) is not None:
            return point
        if not self.job.options.test_size:  # nobody asked for these metrics
            return np.full((len(given), len(targets)), np.nan)
        raise UnusableModelError(
            f"The model gives several values a row, and none is named as the prediction of {', '.join(targets)}, so "
            f"it cannot be measured. Name that output after the target or one of {', '.join(POINT_NAMES)}, in a "
            "DataFrame or a dict, or leave out test_size."
        )


def labels_in(table: pa.Table) -> set[Any]:
    return {label for text in one_chunk(table["classes"]).unique().to_pylist() for label in json.loads(text)}


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else repr(value)
