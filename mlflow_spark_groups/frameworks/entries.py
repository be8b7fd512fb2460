"""Models to and from the rows of a shard."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.compiled.layout import LINK, Flat, flatten
from mlflow_spark_groups.compiled.program import METHODS, Builder, Link, NotCompilable, Program
from mlflow_spark_groups.compiled.program_bank import PROGRAM_FIELDS, program_columns
from mlflow_spark_groups.compiled.score_kernel import has_method
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.frameworks.base import Table
from mlflow_spark_groups.pack.code.pickling import Needs

ENTRY_SCHEMA = pa.schema([("kind", pa.string()), *PROGRAM_FIELDS, ("model", pa.large_binary())])
LARGEST_MODEL = 2**31 - 2**20  # a Parquet page holds at most 2 GiB


class Entry(NamedTuple):
    kind: str
    flat: Flat | None
    classes: Sequence[Any]
    data: bytes | None  # None in a scoring-only pack
    not_compiled: str | None = None

    @property
    def tells_outputs(self) -> bool:
        """Whether its program says what the model gives. That of a regressor or a classifier does."""
        return self.flat is not None and self.flat.code[LINK] <= Link.VOTE

    @property
    def nbytes(self) -> int:
        return len(self.data or b"") + (self.flat.code.nbytes + self.flat.numbers.nbytes if self.flat else 0)


def compile_model(model: Any, features: Sequence[str]) -> Program:
    """The model as a program over these inputs, where an array's name stands once per element."""
    framework, builder = frameworks.of(model), Builder(len(features))
    names, features = framework.features(model), framework.spellings(model, features)
    if names is None or names == list(features):
        table = Table(tuple(range(len(features))), tuple(features))
    elif set(names) <= set(features):
        columns = tuple(i for name in names for i, feature in enumerate(features) if feature == name)
        table = Table(columns, tuple(features[i] for i in columns))
    else:
        raise NotCompilable(f"{type(model).__name__} names its columns otherwise")
    head = framework.compile(model, builder, table)
    if head.link >= Link.NEAREST:
        head = replace(head, names=tuple(output_names(model) or ()))
    return builder.finish(head)


def output_names(model: Any) -> list[str] | None:
    """The names of the columns that a model's ``transform`` gives, if it tells."""
    with suppress(AttributeError, ValueError):  # it, or a step of it, does not
        return list(map(str, model.get_feature_names_out()))
    return None


def stands_for(flat: Flat, method: str) -> bool:
    """Whether a program gives what this method of its model does."""
    return method in METHODS and has_method(int(flat.code[LINK]), METHODS[method])


def labels_of(model: Any) -> list[Any]:
    classes = frameworks.of(model).classes(model)
    labels = classes.tolist() if isinstance(classes, np.ndarray) else list(() if classes is None else classes)
    labels = [label.item() if isinstance(label, np.generic) else label for label in labels]
    for label in labels:
        if not isinstance(label, int | float | str):
            raise InputError(
                f"{type(model).__name__} has the class {label!r}. A classifier must have one target whose "
                "labels are integers, floats, text or booleans."
            )
    return labels


def encode(
    model: Any,
    features: Sequence[str],
    needs: Needs,
    *,
    scoring_only: bool = False,
    veto: str | None = None,
    method: str = "",
) -> Entry:
    """Compile a model unless ``veto`` gives a reason not to, and serialize what the program lacks.

    Given a ``method``, a program that does not stand for it is left out.
    """
    framework, flat, reason = frameworks.of(model), None, veto
    classes = labels_of(model)
    if not veto or framework.self_scoring:
        try:
            made = flatten(compile_model(model, features))
            if method and not framework.self_scoring and not stands_for(made, method):
                raise NotCompilable(f"the pack's method is {method}")
            flat, reason, framework = made, None, framework.storage(model)
        except NotCompilable as error:
            reason = str(error)
        except Exception as error:  # most likely a release of the library that the compiler has not met
            flat, reason = None, f"compiling it raised {type(error).__name__}: {error}"
    if flat is None and (scoring_only or framework.self_scoring):
        raise must_compile(str(reason))
    entry = Entry(
        framework.kind, flat, classes, None if scoring_only else framework.dump(model, flat, needs), reason
    )
    if entry.nbytes > LARGEST_MODEL:
        raise InputError(
            f"The model takes {entry.nbytes:,} bytes, and the limit is 2 GiB. Use a smaller model."
        )
    return entry


def must_compile(reason: str) -> InputError:
    return InputError(
        f"This model can be stored only in compiled form, but {reason}. Use only steps that compile, or leave "
        "scoring_only off if it is on."
    )


def decode(entry: Entry) -> Any:
    assert entry.data is not None
    return frameworks.named(entry.kind).load(entry.data, entry.flat, entry.classes)


def to_table(entries: Sequence[Entry]) -> pa.Table:
    programs = program_columns([entry.flat for entry in entries], [entry.classes for entry in entries])
    kinds, data = [entry.kind for entry in entries], [entry.data for entry in entries]
    return pa.table([kinds, *programs, data], schema=ENTRY_SCHEMA)


def from_table(table: pa.Table, row: int) -> Entry:
    kind, code, numbers, words, classes, data = (table[name][row] for name in ENTRY_SCHEMA.names)
    flat = Flat(code.values.to_numpy(), numbers.values.to_numpy(), words.as_py()) if len(code) else None
    return Entry(kind.as_py(), flat, json.loads(classes.as_py()), data.as_py())
