"""The one loop that makes a batch of groups' models: split, fit, measure, choose, gate and refit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.errors import UnusableModelError
from mlflow_spark_groups.evaluation import metrics
from mlflow_spark_groups.pack.code.pickling import Needs
from mlflow_spark_groups.pack.traits import Traits
from mlflow_spark_groups.training.encoder import FailedCheck
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners.protocol import Fit, Fitted, Learner

Scores = dict[str, np.ndarray]


class Batch(Protocol):
    """The rows of some groups, in memory or on the cluster."""

    sizes: np.ndarray

    def split(self) -> tuple[Self, Self]: ...

    def select(self, groups: np.ndarray) -> Self: ...


class Selection(NamedTuple):
    """What came of a batch of groups. It holds no live model, so it can pass between processes."""

    table: pa.Table  # as in `Fitted`
    columns: dict[str, Any]  # of the groups table
    traits: Traits  # with `needs`, of the candidates that some group keeps a model of
    needs: Needs
    warnings: Mapping[str, str] = {}  # of the fits, one per category

    @classmethod
    def failed(cls, error: str) -> Selection:
        """For one group."""
        columns = {"status": np.array(["failed"], object)} | _error_columns(np.array([error], object))
        return cls(Fitted.of([Fit()]).table, columns, Traits(), set())


def select(learners: Mapping[str | None, Learner], rows: Batch, job: Job, is_fallback: bool) -> Selection:
    gate = None if is_fallback else job.gate
    options, count, names = job.options, len(rows.sizes), list(learners)
    training, judged = rows.split() if options.test_size else (rows, rows)
    attempts = [_fit(name, learner, training) for name, learner in learners.items()]
    measured = [
        _measure(learner, fitted, judged, job)
        for learner, fitted in zip(learners.values(), attempts, strict=True)
    ]
    errors = np.array([errors for _, errors in measured])
    choice, scores = _choose([scores for scores, _ in measured], errors.astype(bool))

    every = np.arange(count)
    error = errors[choice, every]
    status = np.where(error.astype(bool), "failed", "ok").astype(object)
    for group in np.flatnonzero(errors.astype(bool).any(axis=0) & (status == "ok")):
        failed = [
            (str(n), *str(e).partition("\n")) for n, e in zip(names, errors[:, group], strict=True) if e
        ]
        error[group] = (
            " ".join(f"Candidate {n!r} failed: {text}" for n, text, *_ in failed) + "\n" + failed[0][-1]
        )
    for group in np.flatnonzero(~gate.passes(scores) & (status == "ok")) if gate else ():
        status[group], error[group] = "rejected", gate and gate.reason(scores, int(group))

    pieces = [(fitted, np.where(choice == i, every, -1)) for i, fitted in enumerate(attempts)]
    again = (status == "ok") & (training.sizes < rows.sizes) & options.refit
    for i, (name, learner) in enumerate(learners.items()):
        if len(members := np.flatnonzero(again & (choice == i))):
            pieces.append((refitted := _fit(name, learner, rows.select(members)), members))
            has_failed = refitted.errors.astype(bool)
            status[members[has_failed]], error[members[has_failed]] = "failed", refitted.errors[has_failed]

    columns = {
        options.metric_prefix + name: np.where(status == "failed", np.nan, v) for name, v in scores.items()
    }
    columns |= {"status": status, "candidate": np.array(names, object)[choice]} | _error_columns(error)
    columns["fit_rows"] = np.where(again, rows.sizes, training.sizes)
    traits, needs = Traits(), Needs()
    for winner in np.unique(choice[status == "ok"]):
        traits |= learners[names[winner]].encoder.traits
        needs |= learners[names[winner]].encoder.needs
    return Selection(Fitted.gather(pieces, count).table, columns, traits, needs)


def _error_columns(errors: np.ndarray) -> dict[str, np.ndarray]:
    """An error's first line is its message, and the rest is its traceback."""
    messages, tracebacks = errors.copy(), np.full(len(errors), None, object)
    for group in np.flatnonzero(errors.astype(bool)):
        messages[group], _, rest = errors[group].partition("\n")
        tracebacks[group] = rest or None
    return {"error": messages, "traceback": tracebacks}


def _fit(name: str | None, learner: Learner, rows: Batch) -> Fitted:
    try:
        return learner.fit(rows)
    except FailedCheck as failure:
        raise FailedCheck(name, *failure.args) from None


def _measure(learner: Learner, fitted: Fitted, rows: Batch, job: Job) -> tuple[Scores, np.ndarray]:
    """A candidate's metrics, and its errors in fitting or in predicting."""
    options, errors = job.options, fitted.errors
    on_training_rows = (
        options.train_metrics and not job.spec.has_predict and learner.encoder.predicts_its_past
    )
    if not job.spec.targets or not (options.test_size or on_training_rows):
        return {}, errors
    if (found := learner.predict(fitted, rows)) is None:
        if options.test_size and not errors.astype(bool).all():
            raise UnusableModelError(
                f"The models' predictions cannot be measured against {', '.join(job.spec.targets)}: metrics need "
                "numeric targets, or one target of labels that the models predict. Leave out test_size."
            )
        return {}, errors
    errors[list(found.errors)] = list(found.errors.values())
    return metrics.measure(
        found.truth, found.predicted, found.classify, found.sizes, found.weights, job.binary
    ), errors


def _choose(all_scores: list[Scores], has_failed: np.ndarray) -> tuple[np.ndarray, Scores]:
    """Per group, the best candidate and its metrics. The first wins ties."""
    count = has_failed.shape[1]
    merit = np.array([np.broadcast_to(metrics.merit(scores), count) for scores in all_scores])
    choice, missing = np.where(has_failed, -np.inf, merit).argmax(axis=0), np.full(count, np.nan)
    names = dict.fromkeys(name for scores in all_scores for name in scores)
    return choice, {
        name: np.array([s.get(name, missing) for s in all_scores])[choice, np.arange(count)] for name in names
    }
