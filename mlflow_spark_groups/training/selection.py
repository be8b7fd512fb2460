"""The one loop that makes a batch of groups' models: split, fit, measure, choose, gate and refit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.columns.arrays import positions
from mlflow_spark_groups.errors import UnusableModelError
from mlflow_spark_groups.evaluation.metrics import Predictions, loss
from mlflow_spark_groups.evaluation.standing import NAIVE
from mlflow_spark_groups.pack.code.pickling import Needs
from mlflow_spark_groups.pack.groups_table import CANDIDATE
from mlflow_spark_groups.pack.traits import Traits
from mlflow_spark_groups.training import held_out
from mlflow_spark_groups.training.encoder import FailedCheck
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.learners.forecaster import ForecasterLearner
from mlflow_spark_groups.training.learners.protocol import NOTES, Fit, Fitted, Learner
from mlflow_spark_groups.training.rows import Fold

Scores = dict[str, np.ndarray]
HELD = "held"  # a column of a selection's table: some of a group's held-out predictions
TRIALS = "trials"  # another: a fallback's entry for each fold


class Batch(Protocol):
    """The rows of some groups, in memory or on the cluster."""

    sizes: np.ndarray

    def folds(self) -> list[Fold[Self]]: ...

    def select(self, groups: np.ndarray) -> Self: ...


class Attempt(NamedTuple):
    """What one candidate made of all the folds."""

    fits: list[Fitted]
    predictions: Predictions | None
    scores: Scores
    errors: np.ndarray  # per group, the first in fitting or in predicting


class Selection(NamedTuple):
    """What came of a batch of groups. It holds no live model, so it can pass between processes."""

    table: pa.Table  # as in `Fitted`, and perhaps `HELD` or `TRIALS`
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
    every = np.arange(count)
    folds = rows.folds() if options.holds_out else [Fold(every, rows, rows)]
    attempts = [_attempt(name, learner, folds, job, count) for name, learner in learners.items()]
    errors, training = np.array([attempt.errors for attempt in attempts]), folds[-1].training
    choice = _choose(attempts, [attempt.scores for attempt in attempts], job)
    all_scores = {
        name: np.array([attempt.scores.get(name, np.full(count, np.nan)) for attempt in attempts])
        for name in dict.fromkeys(name for attempt in attempts for name in attempt.scores)
    }
    scores = {name: values[choice, every] for name, values in all_scores.items()}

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

    pieces = _winners(attempts, choice, -1)
    again = (status == "ok") & (training.sizes < rows.sizes) & bool(options.refit or options.cv)
    for i, (name, learner) in enumerate(learners.items()):
        if len(members := np.flatnonzero(again & (choice == i))):
            pieces.append((refitted := _refit(name, learner, rows, members, attempts[i]), members))
            has_failed = refitted.errors.astype(bool)
            status[members[has_failed]], error[members[has_failed]] = "failed", refitted.errors[has_failed]

    columns: dict[str, Any] = {
        options.metric_prefix + name: np.where(status == "failed", np.nan, v) for name, v in scores.items()
    }
    columns |= {"status": status, "candidate": np.array(names, object)[choice]} | _error_columns(error)
    columns["fit_rows"] = np.where(again, rows.sizes, training.sizes)
    if options.holds_out:
        columns["test_rows"] = sum(np.bincount(f.groups, f.held.sizes, count).astype(np.int64) for f in folds)
    if names != [None]:
        columns["candidates"] = _candidates(names, all_scores, errors)
    traits, needs = Traits(), Needs()
    for winner in np.unique(choice[status == "ok"]):
        traits |= learners[names[winner]].encoder.traits
        needs |= learners[names[winner]].encoder.needs
    table = Fitted.gather(pieces, count).table
    if is_fallback and job.has_parents:
        table = table.append_column(TRIALS, _trials(attempts, choice))
    elif job.kept_rows and (status != "failed").any():
        held_out.check_blendable(predictions := _unflattered(attempts, job), traits, job)
        table = table.append_column(HELD, held_out.sample(predictions, job))
    return Selection(table, columns, traits, needs)


def _winners(attempts: Sequence[Attempt], choice: np.ndarray, fold: int) -> list[tuple[Fitted, np.ndarray]]:
    every = np.arange(len(choice))
    return [(attempt.fits[fold], np.where(choice == i, every, -1)) for i, attempt in enumerate(attempts)]


def _trials(attempts: Sequence[Attempt], choice: np.ndarray) -> pa.Array:
    count, folds = len(choice), len(attempts[0].fits)
    tables = [Fitted.gather(_winners(attempts, choice, fold), count).table for fold in range(folds)]
    by_group = pa.concat_tables(tables).take(np.arange(count * folds).reshape(folds, count).T.ravel())
    return pa.FixedSizeListArray.from_arrays(
        by_group.drop_columns(list(NOTES)).to_struct_array().combine_chunks(), folds
    )


def _candidates(names: Sequence[str | None], scores: Scores, errors: np.ndarray) -> pa.Array:
    """The groups table's column, from arrays of (candidates, groups)."""
    count, groups, errors = len(names), errors.shape[1], errors.T.ravel()
    values = np.array(list(scores.values())).T.reshape(len(errors), len(scores))
    values[errors.astype(bool)] = np.nan
    by_name = pa.MapArray.from_arrays(
        np.arange(len(errors) + 1) * len(scores),
        pa.array([*scores] * len(errors), pa.string()),
        values.ravel(),
    )
    fields = [pa.array([*names] * groups), by_name, pa.array(_error_columns(errors)["error"], pa.string())]
    return pa.ListArray.from_arrays(
        np.arange(groups + 1) * count, pa.StructArray.from_arrays(fields, fields=CANDIDATE)
    )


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


def _refit(name: str | None, learner: Learner, rows: Any, members: np.ndarray, attempt: Attempt) -> Fitted:
    if isinstance(learner, ForecasterLearner) and (found := attempt.predictions):  # which keeps its backtest
        backtests = np.split(found.predicted, np.cumsum(found.sizes)[:-1])
        return learner.fit(rows.select(members), [backtests[group] for group in members])
    return _fit(name, learner, rows.select(members))


def _attempt(name: str | None, learner: Learner, folds: Sequence[Fold[Any]], job: Job, count: int) -> Attempt:
    fits, parts, errors = [], [], np.full(count, None, object)
    for fold in folds:
        fits.append(fitted := _fit(name, learner, fold.training))
        parts.append(part := _predict(learner, fitted, fold.held, job))
        failures = fitted.errors
        if part is not None:
            failures[list(part.errors)] = list(part.errors.values())
        errors[fold.groups] = np.where(errors[fold.groups].astype(bool), errors[fold.groups], failures)
    if (last := parts[-1]) is None:
        return Attempt(fits, None, {}, errors)
    # An earlier fold has no predictions if all its groups failed.
    by_fold = [
        (f.groups, part or held_out.blank(last, f.held.sizes)) for f, part in zip(folds, parts, strict=True)
    ]
    failed = np.flatnonzero(errors.astype(bool)).tolist()
    found = held_out.join(by_fold, count)._replace(errors={group: errors[group] for group in failed})
    scores = job.metrics.measure(found, job.binary)
    if found.naive is not None:
        baseline = job.metrics.measure(found._replace(predicted=found.naive), job.binary)
        scores |= {NAIVE + metric: values for metric, values in baseline.items()}
    return Attempt(fits, found, scores, errors)


def _predict(learner: Learner, fitted: Fitted, rows: Batch, job: Job) -> Predictions | None:
    options = job.options
    on_training_rows = (
        options.train_metrics and not job.spec.has_predict and learner.encoder.predicts_its_past
    )
    # A forecaster's learner needs no model to give the fold's rows, and the other folds' groups need them joined.
    has_no_model = fitted.errors.astype(bool).all() and not job.forecasting
    if not job.spec.targets or not (options.holds_out or on_training_rows) or has_no_model:
        return None
    if (found := learner.predict(fitted, rows)) is None and options.holds_out:
        raise UnusableModelError(
            f"The models' predictions cannot be measured against {', '.join(job.spec.targets)}: metrics need "
            "numeric targets, or one target of labels that the models predict. Leave out test_size."
        )
    return found


def _deciding(job: Job, found: Predictions) -> tuple[str, str]:
    return job.metrics.select_for(found.classify), "accuracy" if found.classify else "mae"


def _choose(attempts: Sequence[Attempt], scores: Sequence[Scores], job: Job) -> np.ndarray:
    """Per group, the best candidate by these scores. The first wins ties, and NaN loses to all but a failure.

    Where no candidate has a value, as for R² of a constant, the plain error decides.
    """
    has_failed = np.array([attempt.errors.astype(bool) for attempt in attempts])
    chosen, plain = np.full((2, *has_failed.shape), np.nan)
    for i, attempt in enumerate(attempts):
        if (found := attempt.predictions) is not None:
            chosen[i], plain[i] = (loss(name, scores[i][name]) for name in _deciding(job, found))
    losses = np.where((np.isnan(chosen) | has_failed).all(axis=0), plain, chosen)
    return np.where(has_failed, np.inf, np.fmin(losses, 1e300)).argmin(axis=0)


def _unflattered(attempts: Sequence[Attempt], job: Job) -> Predictions:
    """Each held-out row as predicted by the candidate that wins on the other half of its group's rows.

    The winner on all of them was chosen for its luck too, which would make weights too high and intervals too narrow.
    """
    attempts = [attempt for attempt in attempts if attempt.predictions is not None]
    found = [attempt.predictions for attempt in attempts if attempt.predictions is not None]
    if len(found) == 1:
        return found[0]
    sizes, deciding = found[0].sizes, _deciding(job, found[0])
    is_odd, winners = positions(sizes) % 2 == 1, []
    for half in (is_odd, ~is_odd):
        halves = [held_out.where(each, half) for each in found]
        scores = [{n: job.metrics.measure(each, job.binary, n)[n] for n in deciding} for each in halves]
        winners.append(np.repeat(_choose(attempts, scores, job), sizes))
    chosen = np.where(is_odd, winners[1], winners[0]), np.arange(len(is_odd))
    mixed: dict[str, Any] = {
        field: np.array([getattr(each, field) for each in found])[chosen]
        for field in ("truth", "weights", "predicted", "probabilities")
        if getattr(found[0], field) is not None
    }
    return found[0]._replace(**mixed)
