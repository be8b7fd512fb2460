"""The sentences at the top of the report, which say whether the models are good."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mlflow_spark_groups.evaluation.standing import NAIVE, Standing
from mlflow_spark_groups.report.summary import TRAIN, Groups, losses
from mlflow_spark_groups.report.text import number, percent


class Finding(NamedTuple):
    claim: str
    evidence: str
    is_warning: bool = False


def findings(groups: Groups, facts: Mapping[str, str], interval: float | None) -> Iterator[Finding]:
    if standing := Standing.of(groups.table, len(groups.keys), groups.headline):
        yield _own_models(standing, int(groups.is_group.sum()))
        if standing.pooled is not None:
            yield _blend(standing, standing.pooled)
    if NAIVE + groups.headline in groups.metrics:
        own, naive = (values[groups.is_group] for values in groups.against(NAIVE))
        if series := int((~np.isnan(own) & ~np.isnan(naive)).sum()):
            wins, defeats = int((own < naive).sum()), int((own > naive).sum())
            claim = f"{wins:,} of {series:,} series beat the seasonal naive forecast."
            yield Finding(
                claim, f"By {groups.headline} on held-out rows, {defeats:,} lose to it.", defeats > wins
            )
    if coverage := facts.get("coverage"):
        aim = f"They aim at {percent(interval)}." if interval else ""
        yield Finding(f"The intervals cover {coverage} of held-out rows.", aim)
    if groups.headline.startswith(TRAIN):
        advice = "That flatters the models. Pass test_size or cv to measure them on held-out rows."
        yield Finding(f"{groups.headline} is measured on training rows.", advice, is_warning=True)


def _outcomes(metric: str, value: float, rivals: dict[str, float]) -> tuple[str, bool]:
    """Such as "better than A and B" or "better than A but worse than B", and whether any rival wins."""
    own, *others = losses(metric, np.array([value, *rivals.values()]))
    outcomes: dict[str, list[str]] = {"better than": [], "as good as": [], "worse than": []}
    for name, other in zip(rivals, others, strict=True):
        is_tied = np.isclose(own, other, rtol=1e-6, atol=0)
        outcomes["as good as" if is_tied else "better than" if own < other else "worse than"].append(name)
    text = " but ".join(f"{words} {' and '.join(names)}" for words, names in outcomes.items() if names)
    return text, bool(outcomes["worse than"])


def _own_models(standing: Standing, count: int) -> Finding:
    rivals = {"their parents": standing.parent, "one global model": standing.global_model}
    if standing.parent == standing.global_model:  # as with one key column, where they are the same model
        rivals = {"one global model": standing.global_model}
    outcome, loses = _outcomes(standing.metric, standing.own, rivals)
    figures = " and ".join(f"{number(value)} for {name}" for name, value in rivals.items())
    evidence = (
        f"On held-out rows their {standing.metric} is {number(standing.own)}, against {figures}. "
        f"{standing.worse:,} of {standing.groups:,} groups ({percent(standing.worse / standing.groups)}) "
        "lose to their parent."
    )
    if unmeasured := count - standing.groups:
        evidence += (
            f" This leaves out {unmeasured:,} of {count:,} groups, which were not measured against a parent."
        )
    if needs_pooling := loses and standing.pooled is None:
        evidence += " Train with pool=True to blend each with its parent."
    return Finding(f"The groups' own models are {outcome}.", evidence, needs_pooling)


def _blend(standing: Standing, pooled: float) -> Finding:
    rivals = {"the own models": standing.own, "one global model": standing.global_model}
    outcome, loses = _outcomes(standing.metric, pooled, rivals)
    evidence = f"Its {standing.metric} is {number(pooled)}."
    return Finding(f"The blend with the parents, which this pack predicts, is {outcome}.", evidence, loses)
