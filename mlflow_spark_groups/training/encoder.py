"""Fitted models into entries. A sample of them is tried out, to learn their traits and check their compiled form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from sklearn.base import is_regressor

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.columns.column import Column, names
from mlflow_spark_groups.compiled import layout
from mlflow_spark_groups.errors import InputError, UnusableModelError
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.frameworks.entries import Entry, output_names
from mlflow_spark_groups.frameworks.verification import disagreement
from mlflow_spark_groups.pack.code.pickling import Needs
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.pack.traits import PREDICTION, PROBA, TRANSFORM, Dependence, Traits
from mlflow_spark_groups.scoring.calling import Calling
from mlflow_spark_groups.scoring.predictor import Answers, Predictor
from mlflow_spark_groups.training.row_dependence import dependence_of, later_rows

COMPILED_FORM, FAST_FIT = "compiled form", "fast fit"
Withdrawn = frozenset[tuple[str | None, str]]  # a candidate, and the shortcut that failed its check
FEW_ROWS = 32  # enough to see what a model gives, and whether a network mixes the rows of a batch
_METHODS = ("predict", PROBA, "decision_function", "score_samples", TRANSFORM)
_MISMATCH = "a compiled form in this pack predicted otherwise than its model, on this release of its library"
_OUTPUT_TYPES = {
    "floating": "double",
    "mixed-integer-float": "double",
    "integer": "int64",
    "boolean": "bool",
    "string": "string",
}


class FailedCheck(Exception):
    """A `COMPILED_FORM` or a `FAST_FIT` differed from the library's result, so no model may keep one."""


class UntriedModelError(InputError):
    """The model raised on all the rows that it was tried on."""


def is_sampled(count: int) -> bool:
    """The 1st, 8th, 64th... model is looked at closely."""
    return count.bit_count() == 1 and count.bit_length() % 3 == 1


class Encoder:
    """Serves one candidate in one task, or one call of ``log_model``."""

    def __init__(
        self, spec: Spec, calling: Calling, may_compile: bool = True, float_target: bool = False
    ) -> None:
        self.traits = Traits()
        self.needs: Needs = set()
        self.predicts_its_past = not calling.whole_groups
        self.not_compiled = calling.not_compiled if may_compile else _MISMATCH
        self.spec, self.calling, self._float_target = spec, calling, float_target
        self._counts, self._shown = Counter[type](), set[object]()

    def predictor(self, model: object, features: list[str] | None = None) -> Predictor:
        return Predictor.of(model, self.spec.settings | dict(self.calling.functions), features=features)

    def method(self, model: object) -> str:
        """The method that gives a model's predictions, which for a classifier are labels."""
        return self.calling.usual_method(model) if self.calling.method in ("", PROBA) else self.calling.method

    def encode(self, model: object) -> Entry:
        method = "" if self.calling.method in ("predict", PROBA) else self.calling.method
        entry = entries.encode(
            model, self.spec.program_inputs, self.needs, veto=self.not_compiled, method=method
        )
        if self.calling.scoring_only and entry.not_compiled:
            raise entries.must_compile(entry.not_compiled)
        return entry._replace(classes=()) if self.calling.has_predict else entry

    def learn(
        self,
        model: object,
        entry: Entry,
        samples: Callable[[], Iterable[pd.DataFrame]],
        shows: Set[object] = frozenset(),
    ) -> None:
        """Add a model's traits. ``samples`` gives frames to try it on, best first.

        ``shows`` says what those rows could bring out that others might not, such as a column that varies.
        """
        framework, method = frameworks.of(model), self.method(model)
        if not framework.self_scoring:
            self.calling.check(model, self.calling.method or method, bool(entry.classes))
        kind = type(framework.last_step(model))
        self._counts[kind] += 1
        is_due = is_sampled(self._counts[kind])
        methods = self._methods(model, entry)
        is_due |= TRANSFORM in methods and not self._knows_names(model)
        found = Traits(classes=frozenset(entry.classes), method=method)
        if entry.flat and is_due:
            reason = disagreement(model, entry, self.spec.program_inputs, next(iter(samples()), None))
            if reason:
                raise FailedCheck(COMPILED_FORM, reason)
        width = int(entry.flat.code[layout.SCORES]) if entry.flat else 0
        if entry.tells_outputs:
            output = Column(PREDICTION, "double", width=width if width > 1 else None)
            found = found if entry.classes else replace(found, outputs=(output,))
        else:
            shows = {("scores", width)} if entry.flat else shows
            is_due |= not shows <= self._shown or not (self.traits.outputs or self.traits.classes)
            # The width of a method such as `transform` may vary by group.
            if is_due or (shows and not entry.flat and self.calling.method not in ("", "predict", PROBA)):
                tried = self._try(model, samples(), thorough=is_due and not entry.flat)
                found |= replace(tried, outputs=()) if entry.classes else tried
        if methods and (is_due or not self.traits.methods):
            found |= Traits(methods=self._outputs_of(model, methods, samples()))
        self.traits |= found
        self._shown |= shows  # only now, so that the next model like a refused one is tried too

    def _methods(self, model: object, entry: Entry) -> list[str]:
        """The methods that scoring may choose from, for a model that neither classifies nor regresses."""
        if entry.classes or self.calling.has_predict or frameworks.of(model).self_scoring:
            return []
        if not hasattr(model, "__sklearn_tags__"):
            return [TRANSFORM] if self.method(model) == TRANSFORM and self._is_named else []
        found = [name for name in _METHODS if hasattr(model, name) and (name != TRANSFORM or self._is_named)]
        if self.calling.scoring_only and entry.flat:
            found = [name for name in found if entries.stands_for(entry.flat, name)]
        return [] if found == ["predict"] or is_regressor(model) else found

    @property
    def _is_named(self) -> bool:
        """A pack that is made with ``method="transform"`` gives one vector a row."""
        return self.calling.method != TRANSFORM

    def _knows_names(self, model: object) -> bool:
        known, found = self.traits.methods.get(TRANSFORM, ()), output_names(model)
        return found is not None and set(found) <= set(names(known))

    def _outputs_of(
        self, model: object, methods: list[str], samples: Iterable[pd.DataFrame]
    ) -> dict[str, tuple[Column, ...]]:
        predictor, found = self.predictor(model), dict[str, tuple[Column, ...]]()
        for rows in samples:
            for method in set(methods) - found.keys():
                with suppress(Exception):  # the pack then lacks this method, and has the others
                    answers = predictor(rows[:FEW_ROWS].copy(), method, named=True)
                    found[method] = tuple(self._output(*item) for item in answers.items())
        return found

    def _try(self, model: object, samples: Iterable[pd.DataFrame], thorough: bool) -> Traits:
        predictor = self.predictor(model)
        predict, order_by = (
            partial(predictor, method=self.method(model), named=self._is_named),
            names(self.spec.order_by),
        )
        may_depend = (
            thorough and predictor.may_depend_on_other_rows and self.traits.dependence < Dependence.ORDER
        )
        causes = []
        for rows in samples:
            rows = rows if may_depend and not predictor.takes_columns else rows[:FEW_ROWS]
            try:
                rows, answers = self._answers(predict, rows, order_by)
            except Exception as error:
                causes.append(error)
                continue
            dependence = (
                dependence_of(predict, rows, answers, bool(order_by), self.calling.whole_groups)
                if may_depend
                else Dependence.NONE
            )
            return Traits(tuple(self._output(*item) for item in answers.items()), dependence=dependence)
        raise UntriedModelError(f"{type(causes[0]).__name__}: {causes[0]}") from causes[0]

    def _answers(
        self, predict: Callable[[pd.DataFrame], Answers], rows: pd.DataFrame, order_by: list[str]
    ) -> tuple[pd.DataFrame, Answers]:
        """Rows that the model predicts for, and its answers. A forecaster may answer only for later periods."""
        try:
            return rows, predict(rows.copy())
        except Exception as error:
            if not order_by or order_by[0] not in rows:
                raise
            later = later_rows(rows, order_by[0])
            try:
                answers = {PREDICTION: np.zeros(0)} if later is None else predict(later.copy())
            except Exception:
                raise error from None
            self.predicts_its_past = False
            return rows[:0] if later is None else later, answers

    def _output(self, name: str, values: np.ndarray) -> Column:
        kind, width = pd.api.types.infer_dtype(values.ravel()), values.shape[1] if values.ndim > 1 else None
        if kind not in _OUTPUT_TYPES:
            raise UnusableModelError(f"The model predicts {kind} values. Predict numbers, booleans or text.")
        if kind == "integer" and self._float_target:  # another group's model may well give fractions
            kind = "floating"
        return Column(
            name, "float" if width and values.dtype == np.float32 else _OUTPUT_TYPES[kind], width=width
        )
