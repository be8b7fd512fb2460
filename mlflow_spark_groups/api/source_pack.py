"""Which pack a model was taken from, so that logging it again calls it as that pack did."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any

from mlflow_spark_groups.pack.reader import Pack

_sources: dict[int, tuple[Pack, int]] = {}  # by the model's id, for as long as it lives


def remember(model: Any, pack: Pack, entry: int) -> None:
    with suppress(TypeError):  # a number or a tuple, which has no method to be called by mistake
        weakref.finalize(model, _sources.pop, id(model), None).atexit = False
        _sources[id(model)] = pack, entry


def source_of(model: Any) -> tuple[Pack, int] | None:
    """The pack, and the model's entry in it."""
    return _sources.get(id(model))
