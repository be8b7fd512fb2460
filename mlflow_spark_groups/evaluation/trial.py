"""A trial of one pack, or of two, on rows that have a target: its checks, and the tally of one batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import Column, is_number, is_text, names
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.evaluation import formulas
from mlflow_spark_groups.evaluation.metrics import CLASSIFICATION, Metrics, Predictions
from mlflow_spark_groups.evaluation.tally import Confusion, Sums, Tally, mean_terms, number_keys
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.traits import PROBA
from mlflow_spark_groups.scoring.forecasts import scales_of
from mlflow_spark_groups.scoring.predictor import POINT_NAMES, point_outputs
from mlflow_spark_groups.scoring.routing import score

COVERAGE = "coverage"
Batch: TypeAlias = pd.DataFrame | pa.Table


def classifies(spec: Spec) -> bool:
    """As in training, a function that gives text or booleans counts as a classifier."""
    return bool(spec.classes) or spec.outputs[0].type in ("string", "bool")


class _Answers(NamedTuple):
    """One pack's, for a batch."""

    answered: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray | None
    bounds: Sequence[np.ndarray]  # the lower and the upper, or none
    is_history: np.ndarray | None


@dataclass(frozen=True)
class Trial:
    """Rows are measured if they have a target and every pack answers them."""

    keys: list[Column]  # that the results are grouped by
    targets: list[str]
    weight: str | None
    metrics: Metrics
    names: tuple[str, ...]  # of what is measured: some of the metrics, and perhaps the coverage
    on_error: str

    @property
    def classify(self) -> bool:
        return bool(self.metrics.classifies)

    @property
    def columns(self) -> list[str]:
        """Those that are needed beside the packs' inputs."""
        return [*self.targets, *filter(None, [self.weight])]

    @property
    def of_whole_groups(self) -> list[str]:
        """The metrics that are not made of sums."""
        return [name for name in self.names if name == "roc_auc" or name in dict(self.metrics.functions)]

    def check_pack(self, spec: Spec) -> None:
        outputs = [spec.outputs[i] for i in self._outputs(spec)]
        values = sum(output.width or 1 for output in outputs)
        if values != len(self.targets) or (self.classify and values > 1):
            raise InputError(
                f"The models give {values} values a row ({', '.join(names(outputs))}), which cannot be measured "
                f"against {', '.join(self.targets)}. Name one target for each number that they give, or one for "
                f"a label. Among named outputs, the one named after the target or one of {', '.join(POINT_NAMES)} "
                "is measured."
            )
        if self.metrics.needs_probabilities and not spec.classes:
            raise InputError(
                "log_loss and roc_auc need probabilities, and this pack's function gives only labels. "
                "Choose another metric, such as 'f1'."
            )

    def check_types(self, spec: Spec, types: Mapping[str, pa.DataType]) -> None:
        """``types`` are those of `columns` in the data."""
        predicts_text = spec.outputs[self._outputs(spec)[0]].type == "string"
        for name in self.columns:
            kind, wants_text = types[name], predicts_text and name in self.targets
            fits = is_text(kind) if wants_text else is_number(kind) or pa.types.is_decimal(kind)
            if not fits and not pa.types.is_null(kind):
                role = "the models predict" if name in self.targets else "weights are"
                raise InputError(
                    f"Column {name!r} holds {kind}, and {role} {'text' if wants_text else 'numbers'}. "
                    "Cast it, or name another column."
                )

    def _outputs(self, spec: Spec) -> list[int]:
        """The positions of the outputs that stand for the targets."""
        every = names(spec.outputs)
        return [every.index(name) for name in point_outputs(every, self.targets) or every]

    def tally(self, packs: Sequence[Pack], batch: Batch) -> Tally:
        """Where some metric is `of_whole_groups`, the batch must hold whole groups."""
        given = {name: keyed.to_arrow(batch[name], name) for name in self.columns}
        for pack in packs:
            self.check_types(pack.spec, {name: values.type for name, values in given.items()})
        # Rows without a target are scored too, since a model may need its whole group.
        answers = [self._score(pack, batch) for pack in packs]
        group, keys = number_keys([keyed.canonical(batch[key.name], key) for key in self.keys], len(batch))
        count = len(keys[0]) if keys else 1

        labelled = np.ones(len(batch), bool)
        for name in (name for name in self.targets if given[name].null_count):
            labelled &= np.asarray(given[name].is_valid())
        measured = np.logical_and.reduce([labelled, *(found.answered for found in answers)])
        left_out = {"unlabelled": ~labelled, "unanswered": labelled & ~measured}
        left_out |= {f"unanswered {i}": labelled & ~found.answered for i, found in enumerate(answers)}
        for i, found in enumerate(answers):
            left_out[f"history {i}"] = labelled & (False if found.is_history is None else found.is_history)
        counts = {name: np.bincount(group[rows], minlength=count) for name, rows in left_out.items()}
        counts["rows"] = np.bincount(group, minlength=count)
        sizes = counts["rows"] - counts["unlabelled"] - counts["unanswered"]

        rows: np.ndarray | slice = slice(None)
        if self.of_whole_groups or not measured.all():
            rows = np.flatnonzero(measured)
            if self.of_whole_groups:
                rows = rows[np.argsort(group[rows], kind="stable")]
            given = {name: values.take(rows) for name, values in given.items()}
        truth, weights = self._truth(given), self._weights(given, sizes.sum())
        # Both packs' errors are divided by one scale, the challenger's if it has any.
        series = next((pack for pack in packs[::-1] if pack.spec.freq and "mase" in self.names), None)
        scales, models = scales_of(series, batch)[rows] if series else None, []
        for pack, found in zip(packs, answers, strict=True):
            probabilities = None if found.probabilities is None else found.probabilities[rows]
            predictions = Predictions(
                truth,
                found.predicted[rows],
                self.classify,
                sizes,
                weights,
                {},
                probabilities,
                pack.spec.classes,
                scales,
            )
            bounds = [bound[rows] for bound in found.bounds]
            models.append(self._sums(predictions, weights, bounds, group[rows]))
        return Tally(keys, counts, models)

    def _score(self, pack: Pack, batch: Batch) -> _Answers:
        spec = pack.spec
        scores = score(
            pack,
            batch,
            "predict" if spec.classes else spec.method,
            "null",
            self.on_error,
            COVERAGE in self.names,
        )
        chosen = [scores.values[i] for i in self._outputs(spec)]
        predicted, answered = chosen[0] if len(chosen) == 1 else np.column_stack(chosen), scores.levels >= 0
        if not spec.classes:  # a prediction of NaN or None is no answer
            answered &= ~pd.isna(predicted).reshape(len(batch), -1).any(axis=1)
        probabilities = None
        if self.metrics.needs_probabilities:
            of_classes = score(pack, batch, PROBA, "null", self.on_error)
            probabilities, answered = of_classes.values[0], answered & (of_classes.levels >= 0)
        return _Answers(
            answered,
            predicted,
            probabilities,
            scores.bounds if COVERAGE in self.names else (),
            scores.is_history,
        )

    def _truth(self, given: Mapping[str, pa.Array]) -> np.ndarray:
        if self.classify:
            return given[self.targets[0]].to_numpy(zero_copy_only=False)
        columns = [_floats(given[name]) for name in self.targets]
        return columns[0] if len(columns) == 1 else np.column_stack(columns)

    def _weights(self, given: Mapping[str, pa.Array], count: int) -> np.ndarray:
        if self.weight is None:
            return np.ones(count)
        weights = _floats(given[self.weight])
        if (unusable := weights[~(np.isfinite(weights) & (weights >= 0))]).size:
            raise InputError(
                f"The weight column {self.weight!r} holds {'a null' if np.isnan(unusable[0]) else unusable[0]}. "
                "Give every row that has a target a finite weight of 0 or more."
            )
        return weights

    def _sums(
        self, found: Predictions, weights: np.ndarray, bounds: Sequence[np.ndarray], group: np.ndarray
    ) -> Sums:
        count, confusion = len(found.sizes), None
        if not self.classify:
            terms = formulas.terms(set(self.names) - {"mase"}, found.truth, found.predicted, weights)
            if (
                found.scales is not None
            ):  # a new or a constant series has none, and must not spoil the overall mean
                scaled = formulas.terms(
                    ["mase"], found.truth, found.predicted, np.ones(len(group)), found.scales
                )
                terms |= mean_terms("mase", scaled["mase"][:, 0], weights)
        elif found.probabilities is not None and "log_loss" in self.names:
            terms = formulas.log_loss_terms(found.truth, found.probabilities, found.classes, weights)
        else:
            terms = {"weight": weights[:, None]}
        if set(self.names) & set(CLASSIFICATION):
            confusion = Confusion(group, found.truth, found.predicted, weights).compact()
        if bounds:
            lower, upper = bounds
            inside = (lower <= found.truth) & (found.truth <= upper)
            terms |= mean_terms(COVERAGE, np.where(np.isnan(lower), np.nan, inside), weights)
        totals = formulas.add_up(terms, group, count)
        for name in self.of_whole_groups:
            values = self.metrics.measure(found, None, only=name)[name]
            totals |= mean_terms(name, values, totals["weight"][:, 0])
        return Sums(totals, confusion)


def _floats(values: pa.Array) -> np.ndarray:
    return pc.cast(values, pa.float64(), safe=False).to_numpy(zero_copy_only=False)
