"""The metrics that a user asks for, measured on many groups at once, and gates on them."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mlflow_spark_groups.errors import InputError, UnusableModelError
from mlflow_spark_groups.evaluation import formulas
from mlflow_spark_groups.pack import groups_table

MetricFunction = Callable[[np.ndarray, np.ndarray], float]
MetricsOption = str | Sequence[str | Mapping[str, MetricFunction]] | Mapping[str, MetricFunction] | None

REGRESSION = ("r2", "rmse", "mae")  # always measured
CLASSIFICATION = formulas.OF_LABELS  # always measured
FORECASTING = ("mase", "wape")  # always measured, beside those of regression
OF_PROBABILITIES = ("log_loss", "roc_auc")
HIGHER_IS_BETTER = ("r2", *CLASSIFICATION, "roc_auc")
_OF_REGRESSORS = (*REGRESSION, "wape", "mape", "smape", "bias", "mase")
_OF_CLASSIFIERS = (*CLASSIFICATION, *OF_PROBABILITIES)
BUILT_IN = (*_OF_REGRESSORS, *_OF_CLASSIFIERS)
# Columns that stand beside the metrics, in `GroupedModel.groups` and in the table of `evaluate`.
_TAKEN = (
    *groups_table.FIELDS,
    *groups_table.OPTIONAL,
    *("coverage", "model_level", "unanswered_rows"),
)
_TAKEN_PREFIXES = ("parent_", "global_", "pooled_", "naive_", "train_")
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(r"\s*(\w+)\s*(>=|<=|>|<)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")


class Predictions(NamedTuple):
    """Rows end to end, of which group ``i`` has ``sizes[i]``."""

    truth: np.ndarray
    predicted: np.ndarray
    classify: bool
    sizes: np.ndarray
    weights: np.ndarray | None
    errors: Mapping[int, str] = {}  # of the groups whose model raised
    probabilities: np.ndarray | None = None  # a column for each of `classes`
    classes: Sequence[Any] = ()
    scales: np.ndarray | None = None  # per row: what MASE divides its error by
    naive: np.ndarray | None = None  # per row: the seasonal naive forecast


@dataclass(frozen=True)
class Metrics:
    """What to measure, and which of it decides between models."""

    classifies: bool | None = None  # None if that is only known from the predictions
    forecasts: bool = False
    extras: tuple[str, ...] = ()  # the built-in metrics that were asked for by name
    functions: tuple[tuple[str, MetricFunction], ...] = ()
    select: str | None = None

    @classmethod
    def parse(cls, metrics: Any, select: Any, classifies: bool | None, forecasts: bool = False) -> Metrics:
        """From the options ``metrics`` and ``select``."""
        classifies = False if forecasts else classifies
        extras: list[str] = []
        functions: dict[str, MetricFunction] = {}
        for item in _items(metrics):
            if isinstance(item, str):
                extras.append(item)
            else:
                functions |= {_checked_name(name, function): function for name, function in item.items()}
        if callable(select):
            listed = [name for name, function in functions.items() if function is select]
            name = listed[0] if listed else _name_of(select, functions)
            functions[name], select = select, name
        elif not isinstance(select, str | None):
            raise InputError(f"Select by a metric's name or a function f(y_true, y_pred), not {select!r}.")
        elif select is not None and select not in functions:
            extras.append(select)
        for name in extras:
            _check_built_in(name, classifies, forecasts, list(functions))
        return cls(classifies, forecasts, tuple(dict.fromkeys(extras)), tuple(functions.items()), select)

    @property
    def names(self) -> tuple[str, ...]:
        """All that a gate may use."""
        return self._names_for(self.classifies)

    def _names_for(self, classify: bool | None) -> tuple[str, ...]:
        usual = REGRESSION * (classify is not True) + CLASSIFICATION * (classify is not False)
        return tuple(
            dict.fromkeys((*usual, *FORECASTING * self.forecasts, *self.extras, *dict(self.functions)))
        )

    @property
    def needs_probabilities(self) -> bool:
        return any(name in OF_PROBABILITIES for name in self.extras)

    def select_for(self, classify: bool) -> str:
        return self.select or ("mase" if self.forecasts else "accuracy" if classify else "rmse")

    def measure(
        self, predictions: Predictions, binary: bool | None, only: str | None = None
    ) -> dict[str, np.ndarray]:
        """One value per group for each metric, or for ``only``. A group without rows gets NaN.

        ``binary`` says that the labels are 0 and 1, and None to look at these rows.
        """
        truth, predicted, classify = predictions.truth, predictions.predicted, predictions.classify
        for name in self.extras:  # a function's or a search's task shows only now
            _check_built_in(name, classify, self.forecasts, [], UnusableModelError)
        names, count = (only,) if only else self._names_for(classify), len(predictions.sizes)
        group = np.repeat(np.arange(count), predictions.sizes)
        weights = np.ones(len(truth)) if predictions.weights is None else predictions.weights.astype(float)
        scores = {name: _call(name, f, predictions) for name, f in self.functions if name in names}
        totals: formulas.Totals = {}
        if not classify:
            totals = formulas.terms(names, truth, predicted, weights, predictions.scales)
        elif set(names) & set(CLASSIFICATION):
            binary = formulas.is_binary(truth) if binary is None else binary
            scores |= formulas.of_labels(truth, predicted, group, count, weights, binary)
        if predictions.probabilities is not None and len(predictions.classes) and len(truth):
            given = (truth, predictions.probabilities, predictions.classes)
            if "log_loss" in names:
                totals = formulas.log_loss_terms(*given, weights)
            if "roc_auc" in names:
                scores["roc_auc"] = formulas.roc_auc(*given, group, count, weights)
        scores |= formulas.finish(names, formulas.add_up(totals, group, count))
        return {name: scores.get(name, np.full(count, np.nan)) for name in names}


def loss(name: str, values: np.ndarray) -> np.ndarray:
    """A metric's values, turned so that lower is better. A user's own metric is a loss already."""
    values = np.asarray(values, float)
    return -values if name in HIGHER_IS_BETTER else abs(values) if name == "bias" else values


def _items(metrics: Any) -> Iterator[str | Mapping[Any, Any]]:
    for item in metrics if isinstance(metrics, list | tuple) else [] if metrics is None else [metrics]:
        if not isinstance(item, str | Mapping):
            raise InputError(
                f"metrics takes names, or a dict from name to function, and got {item!r}. "
                "Write metrics=['wape', 'bias'] or metrics={'cost': cost}."
            )
        yield item


def _check_built_in(
    name: str, classifies: bool | None, forecasts: bool, own: list[str], error: type[InputError] = InputError
) -> None:
    suitable = _OF_REGRESSORS * (classifies is not True) + _OF_CLASSIFIERS * (classifies is not False)
    choices = [choice for choice in suitable if forecasts or choice != "mase"]
    if name in choices:
        return
    kind = "forecasters" if name == "mase" else "regressors" if name in _OF_REGRESSORS else "classifiers"
    problem = f"The metric {name!r} is for {kind}" if name in BUILT_IN else f"There is no metric {name!r}"
    raise error(f"{problem}. Choose from {', '.join(choices + own)}, or give a function f(y_true, y_pred).")


def _is_free(name: object) -> bool:
    """Whether a user's metric can have this name in a gate, in a table and in MLflow."""
    return (
        isinstance(name, str)
        and name.isidentifier()
        and name.lower() not in (*BUILT_IN, *_TAKEN, "and")
        and not name.startswith(_TAKEN_PREFIXES)
    )


def _checked_name(name: Any, function: object) -> str:
    if not callable(function):
        raise InputError(f"The metric {name!r} must be a function f(y_true, y_pred), and is {function!r}.")
    if not isinstance(name, str) or not name.isidentifier():
        raise InputError(
            f"A metric cannot be named {name!r}. Use letters, digits and underscores, and begin with a letter."
        )
    if not _is_free(name):
        raise InputError(
            f"The metric name {name!r} is kept for a built-in metric or another column of the results. "
            f"Call yours something else, such as 'my_{name}'."
        )
    return name


def _name_of(function: MetricFunction, taken: Mapping[str, object]) -> str:
    name = getattr(function, "__name__", "")
    name = name if _is_free(name) else "loss"
    while name in taken:
        name += "_"
    return name


def _call(name: str, function: MetricFunction, predictions: Predictions) -> np.ndarray:
    values, ends = np.full(len(predictions.sizes), np.nan), np.cumsum(predictions.sizes)
    for group in np.flatnonzero(predictions.sizes).tolist():
        if group in predictions.errors:
            continue
        rows = slice(ends[group] - predictions.sizes[group], ends[group])
        try:  # on copies, since the other metrics read the same arrays
            values[group] = float(
                function(predictions.truth[rows].copy(), predictions.predicted[rows].copy())
            )
        except Exception as error:
            raise UnusableModelError(
                f"The metric {name!r} failed on a group of {predictions.sizes[group]:,} rows: "
                f"{type(error).__name__}: {error}. It is called with two NumPy arrays, y_true and y_pred, and "
                "must return one number, which may be NaN where it has no answer."
            ) from error
    return values


def measure(
    truth: np.ndarray,
    predicted: np.ndarray,
    classify: bool,
    sizes: Sequence[int] | np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """The usual metrics, of one group or of runs of ``sizes`` rows."""
    sizes = np.asarray([len(truth)] if sizes is None else sizes)
    return Metrics().measure(Predictions(truth, predicted, classify, sizes, None), None)


@dataclass(frozen=True)
class Gate:
    """Conditions on metrics that must all hold, such as ``"r2 > 0.75 and mae <= 3"``."""

    text: str
    conditions: tuple[tuple[str, str, float], ...]

    @classmethod
    def parse(cls, text: Any, metrics: Sequence[str]) -> Gate:
        conditions = []
        spellings = {name.lower(): name for name in metrics} | {name: name for name in metrics}
        for part in re.split(r"\band\b", str(text), flags=re.IGNORECASE):
            match = _CONDITION.fullmatch(part)
            name = match and (spellings.get(match[1]) or spellings.get(match[1].lower()))
            if not match or not name:
                raise InputError(
                    f"The gate {text!r} is not a condition on this model's metrics. Compare one of "
                    f"{', '.join(metrics)} with a number, as in '{metrics[0]} > 0.75'; join several with 'and'."
                )
            conditions.append((name, match[2], float(match[3])))
        return cls(text, tuple(conditions))

    def passes(self, scores: Mapping[str, Any]) -> np.ndarray:
        """Per group. A metric that is NaN or absent misses."""
        outcomes = [
            _COMPARISONS[sign](scores.get(name, np.nan), bound) for name, sign, bound in self.conditions
        ]
        return np.all(np.broadcast_arrays(*outcomes), axis=0)

    def reason(self, scores: Mapping[str, np.ndarray], group: int = 0) -> str:
        return f"Missed the gate {self.text}: {self.figures(scores, group)}"

    def figures(self, scores: Mapping[str, np.ndarray], group: int = 0) -> str:
        named = dict.fromkeys(name for name, _, _ in self.conditions)
        return ", ".join(
            f"{name} is {scores[name][group] if name in scores else np.nan:.4g}" for name in named
        )
