"""The pages of `evaluate` and `compare`. Their size does not depend on the number of groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.evaluation.metrics import loss
from mlflow_spark_groups.evaluation.results import CHALLENGER, CHAMPION, Comparison, Evaluation
from mlflow_spark_groups.pack.groups_table import METRIC
from mlflow_spark_groups.pack.index import key_names
from mlflow_spark_groups.report.charts import charts
from mlflow_spark_groups.report.listing import every_row
from mlflow_spark_groups.report.pages import page
from mlflow_spark_groups.report.ranking import Ranking
from mlflow_spark_groups.report.summary import Groups, better
from mlflow_spark_groups.report.text import number, percent

LISTED = 25  # groups in each table


class Extract(NamedTuple):
    """The first groups of a ranking, as text."""

    title: str
    note: str
    total: int  # of the groups that are ranked
    labels: list[str]
    columns: dict[str, list[str]]


def evaluation_page(
    result: Evaluation, metrics: Sequence[str], headline: str, weights: np.ndarray, facts: Mapping[str, str]
) -> bytes:
    """``weights`` has, for each group, the weight of the rows that it was measured on."""
    table = result.groups
    view = _view(table, weights, metrics, headline)
    ranking, shown = Ranking(view), table[["rows", *metrics]]
    if ranking.has_shares:
        shown.insert(1, "share of the error", ranking.shares(np.arange(len(shown))))
        title, note = "Groups with the most error", f"By their share of the {ranking.what}."
    else:
        title, note = "Worst groups", f"By {view.headline}."
    extracts = [
        _extract(view, title, note, shown, ranking.badness, ~np.isnan(ranking.badness)),
        _unanswered(view, table, ["rows", "unanswered_rows"]),
    ]
    return page(
        "evaluation.html",
        keys=view.keys,
        facts=facts,
        overall=result.overall,
        metrics=metrics,
        by_fallbacks=int((table["model_level"] < len(view.keys)).sum()),
        charts=[chart._replace(legend=()) for chart in charts(view)],
        extracts=extracts,
    )


def comparison_page(result: Comparison, weights: np.ndarray, facts: Mapping[str, str]) -> bytes:
    table, metric = result.groups, result.metric
    view = _view(table, weights, [], "")
    with np.errstate(invalid="ignore"):
        gain = weights * (
            loss(metric, table[CHAMPION].to_numpy()) - loss(metric, table[CHALLENGER].to_numpy())
        )
    shown, note = (
        table[["rows", CHAMPION, CHALLENGER]],
        f"By the difference in {metric}, times the group's size.",
    )
    extracts = [
        _extract(
            view, f"Where the {side} wins", note, shown, sign * gain, (table["winner"] == side).to_numpy()
        )
        for side, sign in ((CHALLENGER, 1), (CHAMPION, -1))
    ]
    extracts.append(
        _unanswered(view, table, ["rows", "champion_unanswered_rows", "challenger_unanswered_rows"])
    )
    return page(
        "comparison.html",
        keys=view.keys,
        facts=facts,
        overall=result.overall,
        metric=metric,
        better=better(metric),
        extracts=extracts,
    )


def to_table(groups: pd.DataFrame) -> pa.Table:
    """A result's groups with the key as columns, for a file."""
    keys = _keys(groups)
    details = {str(name): pa.array(values, from_pandas=True) for name, values in groups.items()}
    return every_row(
        pa.table(dict(zip(key_names(len(keys)), keys.values(), strict=True)) | details), list(keys)
    )


def _keys(groups: pd.DataFrame) -> dict[str, pa.Array]:
    levels = (groups.index.get_level_values(i) for i in range(groups.index.nlevels))
    return {str(level.name): pa.array(level, from_pandas=True) for level in levels if level.name is not None}


def _view(groups: pd.DataFrame, weights: np.ndarray, metrics: Sequence[str], headline: str) -> Groups:
    """The result as a pack's groups table, from which the report draws its labels, ranking and charts."""
    keys, count = _keys(groups), len(groups)
    columns = dict(zip(key_names(len(keys)), keys.values(), strict=True))
    columns |= dict.fromkeys(("status", "origin", "error"), pa.nulls(count, pa.string()))
    columns |= {"level": np.full(count, len(keys)), "rows": groups["rows"].to_numpy(), "test_rows": weights}
    columns |= {METRIC + name: groups[name].to_numpy() for name in metrics}
    return Groups(pa.table(columns), list(keys), headline)


def _unanswered(view: Groups, groups: pd.DataFrame, columns: list[str]) -> Extract:
    counts, note = groups["unanswered_rows"].to_numpy(), "These rows have a target, and are in no metric."
    return _extract(view, "Groups with unanswered rows", note, groups[columns], counts, counts > 0)


def _extract(
    view: Groups, title: str, note: str, shown: pd.DataFrame, priority: np.ndarray, among: np.ndarray
) -> Extract:
    positions = np.flatnonzero(among)
    positions = positions[np.argsort(-priority[positions], kind="stable")[:LISTED]]
    columns = {}
    for name, values in shown.iloc[positions].items():
        write = (
            percent if name == "share of the error" else "{:,}".format if values.dtype.kind == "i" else number
        )
        columns[str(name)] = [write(value) for value in values]
    return Extract(title, note, int(among.sum()), view.labels(positions), columns)
