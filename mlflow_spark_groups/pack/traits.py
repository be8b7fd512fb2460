"""What a pack learns from its models: what they predict, and whether their rows affect each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum

from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack.manifest import Spec

PREDICTION, PROBA, TRANSFORM = "prediction", "predict_proba", "transform"
Label = str | float | int | bool
_LABEL_TYPES: dict[type, str] = {str: "string", float: "double", int: "int64", bool: "bool"}  # widest first


class Dependence(IntEnum):
    """What a row's prediction depends on, besides the row."""

    NONE = 0
    POSSIBLE = 1  # nothing was found, but the model runs code that could hide it
    ROWS = 2  # which rows come with it, as a share of the group's total does
    ORDER = 3  # their order too, as a forecast or a lag does


@dataclass(frozen=True)
class Traits:
    """Classifiers have ``classes`` and other models have ``outputs``. ``a | b`` describes the models of both."""

    outputs: tuple[Column, ...] = ()
    classes: frozenset[Label] = frozenset()
    method: str = ""
    dependence: Dependence = Dependence.NONE
    # As `Spec.methods`. A method has no outputs if the models disagree about them.
    methods: Mapping[str, tuple[Column, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: Spec) -> Traits:
        dependence = Dependence.POSSIBLE if spec.optional_order else Dependence.NONE
        if spec.whole_groups:
            dependence = Dependence.ORDER if spec.order_by else Dependence.ROWS
        outputs, methods = () if spec.classes else spec.outputs, spec.methods.items()
        return cls(
            tuple(outputs),
            frozenset(spec.classes),
            spec.method,
            dependence,
            {m: tuple(o) for m, o in methods},
        )

    def __or__(self, other: Traits) -> Traits:
        if (self.classes and other.outputs) or (self.outputs and other.classes):
            raise InputError("Classifiers and other models are mixed. Keep them in separate packs.")
        methods = {**self.methods, **other.methods}
        for name in self.methods.keys() & other.methods.keys():
            methods[name] = _of_both(name, self.methods[name], other.methods[name])
        is_named = all(side.method == TRANSFORM and TRANSFORM in side.methods for side in (self, other))
        outputs = (is_named and methods[TRANSFORM]) or _common_outputs(self.outputs, other.outputs)
        dependence = max(self.dependence, other.dependence)
        return Traits(outputs, self.classes | other.classes, self.method or other.method, dependence, methods)

    def complete(self, spec: Spec) -> Spec:
        """Fill in what could not be known before the models were."""
        method, whole_groups = (
            spec.method or self.method,
            spec.whole_groups or self.dependence >= Dependence.ROWS,
        )
        methods = {name: list(outputs) for name, outputs in sorted(self.methods.items()) if outputs}
        spec = replace(
            spec, method=method, whole_groups=whole_groups, outputs=list(self.outputs), methods=methods
        )
        if not self.classes:
            return spec
        kinds = set(map(type, self.classes))
        if str in kinds and len(kinds) > 1:
            raise InputError(
                "Some models have text labels and others have numbers. Give the labels one type."
            )
        kind = next(kind for kind in _LABEL_TYPES if kind in kinds)
        return replace(
            spec, classes=sorted(map(kind, self.classes)), outputs=[Column(PREDICTION, _LABEL_TYPES[kind])]
        )


def _of_both(method: str, known: tuple[Column, ...], found: tuple[Column, ...]) -> tuple[Column, ...]:
    """Named outputs are joined by name, since each group's encoder may have seen other categories."""
    if known == found or not (known and found):
        return known and found
    if method != TRANSFORM or any(column.width for column in known + found):
        try:
            return _common_outputs(known, found)
        except InputError:
            return ()
    text = {column.name: column for column in known + found if column.type == "string"}
    return tuple(({column.name: column for column in known + found} | text).values())


def _common_outputs(known: tuple[Column, ...], found: tuple[Column, ...]) -> tuple[Column, ...]:
    if not known or not found or known == found:
        return known or found
    shapes = [
        [(column.name, column.width, column.type == "string") for column in side] for side in (known, found)
    ]
    if shapes[0] != shapes[1]:
        one, other = (", ".join(f"{c.type} x {c.width or 1}" for c in side) for side in (known, found))
        raise InputError(f"Some models predict {one} and others {other}. Keep them in separate packs.")
    return tuple(
        a if a == b else Column(a.name, "double", width=a.width) for a, b in zip(known, found, strict=True)
    )
