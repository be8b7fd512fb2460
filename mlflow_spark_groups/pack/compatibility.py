"""Whether a new pack would call a pack's models as that pack does. Retraining and merging both ask."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mlflow_spark_groups.columns.calendar import holds_integers
from mlflow_spark_groups.columns.column import Column, names
from mlflow_spark_groups.pack.manifest import FUNCTIONS, Spec
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.traits import PROBA

OTHER_TASK = "one of the two has classifiers and the other does not"
_DEFAULT_SETTINGS = {"input_shapes": None, "precision": "float32"}  # of those that change predictions


class Mismatch(NamedTuple):
    what: str
    old: object
    new: object


def mismatch(old: Spec, new: Spec) -> Mismatch | None:
    """The first way in which two packs are not for the same job at all."""
    facts = {
        "keys": lambda spec: [f"{key.name}: {key.arrow}" for key in spec.keys],
        "freq": lambda spec: spec.freq or None,
        "the time column": lambda spec: [f"{c.name}: {_time_form(c)}" for c in spec.order_by if spec.freq],
        "features": lambda spec: names(spec.features),
        "target": lambda spec: spec.targets or new.targets,  # models packed without data have none
        "scoring_only": lambda spec: spec.scoring_only,
        "a predict function": lambda spec: spec.has_predict,
    }
    found = (Mismatch(what, fact(old), fact(new)) for what, fact in facts.items())
    return next((each for each in found if each.old != each.new), None)


def _time_form(column: Column) -> str:
    return "integers" if holds_integers(column) else " ".join(filter(None, [column.type, column.zone]))


def functions_of(pack: Pack) -> object:
    """What identifies a pack's functions; None if it has none. Format 1 has only their file's checksum."""
    file = pack.manifest.file(FUNCTIONS)
    return file and (pack.spec.functions_digest or file.digests)


def differences(pack: Pack, new: Spec, functions: object, classifies: list[bool | None]) -> Iterator[str]:
    """The ways in which a new pack would call a model of ``pack`` otherwise than ``pack`` does.

    The new pack has this spec and these functions. ``classifies`` says, for each kind of model in it, whether
    that is a classifier, if it is known.
    """
    old = pack.spec
    if functions_of(pack) != functions:
        yield "the predict, preprocess or postprocess function changed"
    usual = {"", "predict", "forward", PROBA} if old.classes else {"", "predict", "forward"}
    usual = {"", "transform"} if old.only_transforms else usual
    if old.method != new.method and not {old.method, new.method} <= usual:
        yield f"the method was {old.method!r} and is {new.method or 'predict'!r}"
    for name, default in _DEFAULT_SETTINGS.items():
        if old.settings.get(name, default) != new.settings.get(name, default):
            yield f"{name} changed"
    if not old.has_predict and (not old.classes) in classifies:
        yield OTHER_TASK
    old_order, new_order = (names(spec.order_by or spec.optional_order) for spec in (old, new))
    if (old_order or old.has_predict) and old_order != new_order:
        yield f"order_by was {old_order} and is {new_order}"
    if old.interval != new.interval:
        yield f"interval was {old.interval} and is {new.interval}"
    # The kernel reads integers and doubles alike.
    by_value = pack.manifest.counts["compiled"] == pack.manifest.counts["entries"]
    for before, now in zip(old.shown, new.shown, strict=False):
        is_alike = by_value and {before.type, now.type} <= {"int32", "int64", "double"}
        if (change := before.change_to(now)) and not is_alike:
            yield f"the column {now.name!r} {change}"
        if before.null != now.null and {before.null, now.null} & {"none", "na"}:
            yield f"a null in the column {now.name!r} was given as {before.null or 'nan'} and is {now.null or 'nan'}"
