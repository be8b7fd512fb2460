"""What `evaluate` and `compare` give, worked out from a trial's tally."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.evaluation import formulas
from mlflow_spark_groups.evaluation.metrics import loss
from mlflow_spark_groups.evaluation.tally import Tally
from mlflow_spark_groups.evaluation.trial import Trial
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring.results import LEVEL

CHAMPION, CHALLENGER, TIE = "champion", "challenger", "tie"
SAME_WITHIN = 1e-9  # relative; the order of a sum, or the path that scored a row, changes a metric by less


@dataclass(frozen=True, eq=False)
class Evaluation:
    """How well a pack predicts some rows.

    Attributes
    ----------
    groups : pandas.DataFrame
        By each key in the data: ``rows``, the metrics, ``unlabelled_rows``, ``unanswered_rows`` and ``model_level``.
    overall : dict
        The metrics of all rows together, and the counts.
    """

    groups: pd.DataFrame = field(repr=False)
    overall: dict[str, Any]

    @classmethod
    def of(cls, trial: Trial, pack: Pack, tally: Tally) -> Evaluation:
        (by_group,), (overall,) = _metrics(trial, [pack], tally)
        counts = _left_out(tally)
        columns = {"rows": tally.counts["rows"], **by_group, **counts, LEVEL: _levels(trial, pack, tally)}
        return cls(_table(trial, tally, columns), overall | _totals(tally, counts))


@dataclass(frozen=True, eq=False)
class Comparison:
    """Two packs on the same rows.

    Attributes
    ----------
    groups : pandas.DataFrame
        By each key in the data: ``rows``, the metric of the ``champion`` and of the ``challenger``, the ``winner``,
        the rows left out, and the level of the model that answered in each pack.
    overall : dict
        ``champion``, ``challenger`` and ``winner`` over all rows together, and the counts.
    improved : list
        The keys where the challenger wins with a model of the group's own.
    metric : str
    """

    groups: pd.DataFrame = field(repr=False)
    overall: dict[str, Any]
    improved: list[Any] = field(repr=False)
    metric: str

    @classmethod
    def of(cls, trial: Trial, packs: Sequence[Pack], tally: Tally) -> Comparison:
        (metric,), sides = trial.names, (CHAMPION, CHALLENGER)
        by_group, overall = (
            {side: scores[metric] for side, scores in zip(sides, found, strict=True)}
            for found in _metrics(trial, packs, tally)
        )
        counts = _left_out(tally)
        counts |= {f"{side}_unanswered_rows": tally.counts[f"unanswered {i}"] for i, side in enumerate(sides)}
        levels = {
            f"{side}_level": _levels(trial, pack, tally) for side, pack in zip(sides, packs, strict=True)
        }

        winner = _better(metric, by_group[CHAMPION], by_group[CHALLENGER])
        # Promoting a model must not cost a group answers that it had, and any answer beats none.
        # A forecaster does not miss the rows that it was fitted on.
        unanswered = [tally.counts[f"unanswered {i}"] for i in range(2)]
        missed = [unanswered[i] - tally.counts[f"history {i}"] for i in range(2)]
        labelled = tally.counts["rows"] - tally.counts["unlabelled"]
        winner[missed[1] > missed[0]] = CHAMPION
        winner[(missed[0] == labelled) & (unanswered[1] < labelled)] = CHALLENGER
        is_own = (levels["challenger_level"] == len(trial.keys)).to_numpy(bool, na_value=False)
        better = np.flatnonzero((winner == CHALLENGER) & is_own)
        improved = (
            keyed.to_python([key.take(better) for key in tally.keys]) if tally.keys else [()] * len(better)
        )

        overall["winner"] = _better(metric, *np.array([[overall[side]] for side in sides]))[0]
        overall |= {f"{side}_wins": int((winner == side).sum()) for side in sides}
        overall |= {"ties": int((winner == TIE).sum()), "improved": len(improved)} | _totals(tally, counts)
        columns = {"rows": tally.counts["rows"], **by_group, "winner": winner, **counts, **levels}
        return cls(_table(trial, tally, columns), overall, improved, metric)


def _better(metric: str, champion: np.ndarray, challenger: np.ndarray) -> np.ndarray:
    """Per group, the side with the better value. As among candidates, NaN is the worst. None if both are NaN."""
    old, new = loss(metric, champion), loss(metric, challenger)
    winner = np.where((new < old) | np.isnan(old), CHALLENGER, CHAMPION).astype(object)
    winner[np.isclose(new, old, rtol=SAME_WITHIN, atol=0)] = TIE
    winner[np.isnan(old) & np.isnan(new)] = None
    return winner


def _metrics(
    trial: Trial, packs: Sequence[Pack], tally: Tally
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """For each pack, the metrics by group; then the same overall."""
    together = tally.overall()
    labels = [np.array(pack.spec.classes, object) for pack in packs]
    labels += [sums.confusion.truth for sums in together.models if sums.confusion is not None]
    binary = all(map(formulas.is_binary, labels))
    overall = [sums.metrics(trial.names, 1, binary) for sums in together.models]
    return (
        [sums.metrics(trial.names, tally.size, binary) for sums in tally.models],
        [{name: float(values[0]) for name, values in scores.items()} for scores in overall],
    )


def _left_out(tally: Tally) -> dict[str, np.ndarray]:
    return {f"{name}_rows": tally.counts[name] for name in ("unlabelled", "unanswered")}


def _totals(tally: Tally, counts: dict[str, np.ndarray]) -> dict[str, int]:
    counts = {"rows": tally.counts["rows"]} | counts
    return {"groups": tally.size} | {name: int(values.sum()) for name, values in counts.items()}


def _levels(trial: Trial, pack: Pack, tally: Tally) -> pd.arrays.IntegerArray:
    """The level of the model that answers each key, or null."""
    by_name = dict(zip(names(trial.keys), tally.keys, strict=True))
    levels = pack.locate([keyed.canonical(by_name[key.name], key) for key in pack.spec.keys], tally.size)[1]
    return pd.arrays.IntegerArray(levels, levels < 0)


def _table(trial: Trial, tally: Tally, columns: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame(columns).set_axis(keyed.to_index(tally.keys, names(trial.keys)))
