"""Fitting one candidate on some groups with its own ``fit``, and predicting with the results."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.base import clone

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.compiled import layout
from mlflow_spark_groups.compiled.bank import Bank, run
from mlflow_spark_groups.compiled.inputs import one_chunk
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.pack.columns import Column, names
from mlflow_spark_groups.pack.writer import Part, agree
from mlflow_spark_groups.scoring.own import PREDICTION, Predictor, agree_closely, describe_outputs, veto
from mlflow_spark_groups.scoring.results import PROBA
from mlflow_spark_groups.training import estimators
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.rows import Rows

NO_ENTRY = entries.Entry("pickle", None, (), b"")
LONGEST_ERROR = 500
PROBE_ROWS = 32


def is_sampled(count: int) -> bool:
    """The 1st, 8th, 64th... model of a task is looked at closely."""
    return count.bit_count() == 1 and count.bit_length() % 3 == 1


def describe_error(error: BaseException) -> str:
    return (
        f"{type(error).__name__}: {' '.join(str(error).split())}"[:LONGEST_ERROR]
        .encode(errors="replace")
        .decode()
    )


@dataclass
class Fitted:
    """One row of ``table`` per group; the dicts hold only the groups that have something to say."""

    table: pa.Table
    models: dict[int, Any] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    not_compiled: dict[int, str] = field(default_factory=dict)
    params: dict[int, str] = field(default_factory=dict)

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
            for name in ("models", "errors", "not_compiled", "params"):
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
        self.features = names(job.spec.features)
        self.classifies = estimators.classifies(estimator)
        self._shown = names(job.spec.inputs) if job.spec.has_predict else self.features
        self.veto = veto(job.spec)
        self._count = 0

    def fit_group(self, rows: Rows, group: int) -> Any:
        job = self.job
        if estimators.is_function(self.estimator):
            model = self.estimator(rows.frame(group, names(job.columns)))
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
        made, fitted = [], Fitted(entries.ENTRY_SCHEMA.empty_table())
        for group in range(len(rows)):
            try:
                model = self.fit_group(rows, group)
                entry = self.encode(model)
                self._count += 1
                if is_sampled(self._count) or not self.part.outputs:
                    entry = self._inspect(model, entry, rows, group)
            except Exception as error:
                fitted.errors[group], entry = describe_error(error), NO_ENTRY
            else:
                fitted.models[group] = model
                if entry.not_compiled:
                    fitted.not_compiled[group] = entry.not_compiled
                if hasattr(model, "best_params_"):
                    fitted.params[group] = json.dumps(model.best_params_, default=_plain, sort_keys=True)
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

    def _inspect(self, model: Any, entry: entries.Entry, rows: Rows, group: int) -> entries.Entry:
        """Learn what the model gives, and hold its compiled form to that."""
        predictor, method = Predictor.of(model, self.job.settings), self._method(model)
        sample = rows.frame(group, self._shown).iloc[:PROBE_ROWS]
        answers = predictor(sample.copy(), method)
        outputs = describe_outputs(answers)
        self.part.method = method
        if self.job.spec.method == PROBA:
            predictor(sample.copy(), PROBA)
        if self.classifies is None:
            self.classifies = bool(entry.classes) or outputs[0].type in ("string", "bool")
        if not self.classifies and (
            entry.flat
            or (outputs[0].type == "int64" and self.job.spec.targets and rows.truth.dtype.kind == "f")
        ):
            outputs = [Column(output.name, "double", width=output.width) for output in outputs]
        self.part.outputs = agree(self.part.outputs, outputs)
        if self.job.spec.has_predict:
            self.part.whole_groups |= predictor.depends_on_other_rows(sample, answers)
        if entry.flat:
            inputs = rows.select(np.array([group])).inputs
            out, status = run(
                layout.unflatten(entry.flat, entry.classes),
                inputs._replace(matrix=inputs.matrix[:, :PROBE_ROWS].copy()),
            )
            ours = (
                np.array(entry.classes, object)[out[status == 0, 0].astype(int)]
                if entry.classes
                else out[status == 0]
            )
            if not agree_closely(ours, answers[PREDICTION][status == 0]):
                self.veto = (
                    "its compiled form predicted otherwise than the model, on this release of its library"
                )
                return self.encode(model)
        return entry

    def predict(self, fitted: Fitted, rows: Rows) -> np.ndarray | None:
        """Like ``rows.truth``, or None if the models predict something else. A group that cannot predict fails."""
        if not self.part.outputs:
            return None
        width, truth = self.part.outputs[0].width or 1, rows.truth
        if len(self.part.outputs) > 1 or width != len(self.job.spec.targets):
            return None
        classes = sorted(labels_in(fitted.table), key=repr)
        out, status = np.zeros((len(truth), width)), np.zeros(len(truth), np.int8)
        bank = Bank(fitted.table, len(self.job.spec.program_inputs), classes, width)
        if bank.arrays and len(truth):
            bank.score(
                rows.inputs, np.arange(len(truth)), rows.starts, np.arange(len(rows)), False, out, status
            )
        else:
            status[:] = 1
        if classes:
            predicted = np.array(classes, object)[out.astype(int)]
        else:
            predicted = out.astype(object) if self.classifies else out
        for group in np.unique(rows.starts.searchsorted(np.flatnonzero(status), "right") - 1).tolist():
            if group not in fitted.errors:
                try:
                    predicted[rows.span(group)] = self._own_prediction(fitted, rows, group).reshape(-1, width)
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
        if predictor.bare is not None and rows.matrix is not None:
            return predictor(rows.matrix[:, rows.span(group)].copy().T, self._method(model))[PREDICTION]
        return predictor(rows.frame(group, self._shown), self._method(model)).popitem()[1]


def labels_in(table: pa.Table) -> set[Any]:
    return {label for text in one_chunk(table["classes"]).unique().to_pylist() for label in json.loads(text)}


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else repr(value)
