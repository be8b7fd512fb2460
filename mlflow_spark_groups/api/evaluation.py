"""`evaluate` and `compare`: packs measured on new rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import mlflow
import numpy as np

from mlflow_spark_groups.api.model import pack_of, uri_of
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.columns.names import Names, as_names
from mlflow_spark_groups.engines.engine import Frame
from mlflow_spark_groups.errors import InputError, warn
from mlflow_spark_groups.evaluation import running
from mlflow_spark_groups.evaluation.metrics import BUILT_IN, MetricFunction, Metrics, MetricsOption
from mlflow_spark_groups.evaluation.results import CHALLENGER, CHAMPION, Comparison, Evaluation
from mlflow_spark_groups.evaluation.trial import COVERAGE, Trial, classifies
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.report import evaluation as pages
from mlflow_spark_groups.scoring.results import check_on_error


def evaluate(
    model: Any,
    df: Frame,
    *,
    metrics: MetricsOption = None,
    target: Names = None,
    weight: str | None = None,
    on_error: Literal["error", "null"] = "error",
) -> Evaluation:
    """Measure a pack on rows that have a target, by group and overall.

    An active run gets the page ``evaluation.html``, and the overall figures as ``eval_<name>``.

    Parameters
    ----------
    model : GroupedModel, URI or ModelInfo
    df : Spark or pandas DataFrame
        Rows that have no target, or that no model answers, are counted and left out of the metrics.
    metrics : str, list of str or dict, optional
        More metrics: built-in names, or a dict from name to ``f(y_true, y_pred)``. ``roc_auc`` and functions are
        measured by group, and their overall value is the mean over the groups, weighted by rows.
    target : str or list of str, optional
        The default is the target that the pack was trained on. A pack from `log_model` has none.
    weight : str, optional
        A column of row weights.
    on_error : {"error", "null"}
        ``"null"`` counts a row that its model refuses as unanswered.

    Returns
    -------
    Evaluation
        With ``groups``, a pandas table by key, and ``overall``, a dict.
    """
    spec = (pack := pack_of(model)).spec
    chosen = Metrics.parse(metrics, _built_in_select(spec), classifies(spec), bool(spec.freq))
    measured = (*chosen.names, *[COVERAGE] * bool(spec.interval))
    trial = _trial([spec], target, weight, chosen, measured, on_error)
    tally = running.run(trial, [pack], df)
    result = Evaluation.of(trial, pack, tally)
    _account_for_rows(trial, result.overall, {"the pack": result.overall["unanswered_rows"]})
    if mlflow.active_run():
        facts = _facts(trial, model=model) | ({"interval": f"{spec.interval:g}"} if spec.interval else {})
        page = pages.evaluation_page(
            result, measured, chosen.select_for(trial.classify), tally.weights, facts
        )
        _log("evaluation", page, {f"eval_{name}": value for name, value in result.overall.items()})
    return result


def compare(
    champion: Any,
    challenger: Any,
    df: Frame,
    *,
    metric: str | MetricFunction | None = None,
    target: Names = None,
    weight: str | None = None,
    on_error: Literal["error", "null"] = "error",
) -> Comparison:
    """Find the groups in which one pack predicts better than another, on the rows that both answer.

    A key that only one pack answers is won by that pack. An active run gets the page ``comparison.html``, and
    the overall figures as ``champion_<metric>``, ``challenger_<metric>`` and ``compare_<count>``.

    Parameters
    ----------
    champion, challenger : GroupedModel, URI or ModelInfo
        Results are by the challenger's key. The champion may be grouped by some of its columns, or by none.
    df : Spark or pandas DataFrame
    metric : str or callable, optional
        A built-in name, or a loss ``f(y_true, y_pred)``. The default is the ``select`` that the challenger was
        trained with, or else the champion's, or else RMSE or accuracy.
    target, weight, on_error
        As in :func:`evaluate`.

    Returns
    -------
    Comparison
        With ``groups``, ``overall`` and ``improved``, the keys for ``champion.merge(challenger, keys=improved)``.
    """
    packs = [pack_of(champion), pack_of(challenger)]
    old, new = (pack.spec for pack in packs)
    _check_comparable(old, new)
    if not (metric is None or isinstance(metric, str) or callable(metric)):
        raise InputError(f"metric is {metric!r}. Give one metric's name, or a function f(y_true, y_pred).")
    metric = _default_metric(old, new) if metric is None else metric
    chosen = Metrics.parse(None, metric, classifies(new), forecasts=bool(new.freq or old.freq))
    trial = _trial([old, new], target, weight, chosen, (chosen.select_for(classifies(new)),), on_error)
    tally = running.run(trial, packs, df)
    result = Comparison.of(trial, packs, tally)
    overall, sides = result.overall, (CHAMPION, CHALLENGER)
    _account_for_rows(trial, overall, {f"the {side}": overall[f"{side}_unanswered_rows"] for side in sides})
    if mlflow.active_run():
        figures = {
            f"{name}_{result.metric}" if name in sides else f"compare_{name}": value
            for name, value in overall.items()
            if name != "winner"
        }
        page = pages.comparison_page(
            result, tally.weights, _facts(trial, champion=champion, challenger=challenger)
        )
        _log("comparison", page, figures)
    return result


def _built_in_select(spec: Spec) -> str | None:
    return spec.select if spec.select in BUILT_IN else None


def _default_metric(champion: Spec, challenger: Spec) -> str | None:
    spec = challenger if challenger.select else champion
    if spec.select and spec.select not in BUILT_IN:
        raise InputError(
            f"The models were selected by your function {spec.select!r}, which a pack does not keep. "
            "Pass it as metric=, or name a built-in metric there."
        )
    return _built_in_select(spec)


def _check_comparable(champion: Spec, challenger: Spec) -> None:
    old, new = names(champion.keys), names(challenger.keys)
    if not set(old) <= set(new):
        remedy = "Swap the two." if set(new) < set(old) else "Evaluate each on its own."
        raise InputError(
            f"The champion is grouped by {old} and the challenger by {new}. Results are by the challenger's "
            f"key, which must hold all the champion's key columns. {remedy}"
        )
    if classifies(champion) != classifies(challenger):
        raise InputError("One pack predicts labels and the other numbers. Compare two packs for one task.")


def _trial(
    specs: Sequence[Spec],
    target: Names,
    weight: str | None,
    metrics: Metrics,
    measured: tuple[str, ...],
    on_error: str,
) -> Trial:
    recorded = list(dict.fromkeys(tuple(spec.targets) for spec in specs if spec.targets))
    if not (targets := as_names("target", target)) and len(recorded) != 1:
        problem = (
            f"The champion was trained on {list(recorded[0])} and the challenger on {list(recorded[1])}."
            if recorded
            else "The pack does not record what its models predict."
        )
        raise InputError(f"{problem} Name the column of true values with target=.")
    if not isinstance(weight, str | None):
        raise InputError(f"weight is {weight!r:.80}. Name one column.")
    return Trial(
        specs[-1].keys, targets or list(recorded[0]), weight, metrics, measured, check_on_error(on_error)
    )


def _account_for_rows(trial: Trial, overall: dict[str, Any], unanswered: dict[str, int]) -> None:
    """Warn once of the rows that were left out, or raise if no pack could be measured on any."""
    rows, unlabelled = overall["rows"], overall["unlabelled_rows"]
    if rows == unlabelled:
        raise InputError(
            f"None of the {rows:,} rows has a value of {', '.join(trial.targets)}. Pass rows that do."
        )
    if min(unanswered.values()) == rows - unlabelled:
        raise InputError(
            f"No model answers any of the {rows - unlabelled:,} rows that have a target. Check that the values "
            f"of {names(trial.keys)} are those in load_model(uri).groups, and that the models take these rows."
        )
    causes = {"have no target": unlabelled} | {
        f"got no answer from {who}": n for who, n in unanswered.items()
    }
    if listed := ", and ".join(f"{count:,} {cause}" for cause, count in causes.items() if count):
        left_out = unlabelled + overall["unanswered_rows"]
        warn(
            f"The metrics leave out {left_out:,} of {rows:,} rows: {listed}. The result's groups counts them by key."
        )


def _facts(trial: Trial, **models: Any) -> dict[str, str]:
    facts = {role: uri_of(model) for role, model in models.items()}
    facts |= {"target": ", ".join(trial.targets), "weight": trial.weight or ""}
    facts["averaged over groups"] = ", ".join(trial.of_whole_groups)
    return {name: text for name, text in facts.items() if text}


def _log(stem: str, page: bytes, figures: dict[str, float]) -> None:
    """A second result in one run gets the next step, and a page of its own."""
    run_id = mlflow.active_run().info.run_id  # type: ignore[union-attr]
    taken, step, name = (
        {file.path for file in mlflow.MlflowClient().list_artifacts(run_id)},
        0,
        f"{stem}.html",
    )
    while name in taken:
        step += 1
        name = f"{stem}-{step}.html"
    mlflow.log_text(page.decode(), name)
    mlflow.log_metrics({name: value for name, value in figures.items() if np.isfinite(value)}, step=step)
