"""Finds the calls that go to small networks of one shape, and makes them as one.

Whatever raises here, or differs from a network's own answer, is left to the networks one by one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mlflow_spark_groups.compiled.tolerance import close, scale_of
from mlflow_spark_groups.pack.code import pickling
from mlflow_spark_groups.pack.manifest import FUNCTIONS, digest
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring import model_loading
from mlflow_spark_groups.scoring.predictor import Answers, per_output

if TYPE_CHECKING:
    from mlflow_spark_groups.frameworks.torch.stacking import Stack, Weights

# Outside these limits, calling each network is as quick.
FEWEST_NETWORKS, MOST_ROWS, LARGEST_NETWORK = 16, 64, 1 << 17
_HELD_BYTES = 1 << 25  # of weights at a time, beside those in the cache
_OVERHEAD = 512  # bytes of Python objects around a network's weights, roughly


def answers(
    pack: Pack, entries: np.ndarray, starts: np.ndarray, columns: Callable[[], dict[str, Any]], method: str
) -> Iterator[tuple[np.ndarray, np.ndarray, Answers]]:
    """Some of the calls, the positions of their rows, and those rows' answers.

    Call ``i`` is to ``entries[i]``, with the rows from ``starts[i]`` to ``starts[i + 1]`` of the columns.
    """
    sizes = np.diff(starts)
    if len(entries) < FEWEST_NETWORKS or not _may_stack(pack, int(entries[0])):
        return
    for size in np.flatnonzero(np.bincount(sizes[sizes <= MOST_ROWS]) >= FEWEST_NETWORKS):
        for stack, calls, members in _by_shape(pack, entries, np.flatnonzero(sizes == size)):
            positions, found = (starts[calls, None] + np.arange(size)).ravel(), None
            with suppress(Exception):
                rows = {name: values[positions] for name, values in columns().items()}
                stacked = per_output(stack.predict_each(members, rows, method), len(positions))
                last = {name: values[-size:] for name, values in rows.items()}
                own = model_loading.predictor(pack, int(entries[calls[-1]]))(last, method)
                if own.keys() == stacked.keys() and all(_ends_with(stacked[n], own[n]) for n in own):
                    found = stacked
            if found:
                yield calls, positions, found


def _ends_with(stacked: np.ndarray, own: np.ndarray) -> bool:
    end = stacked[-len(own) :]
    return end.shape == own.shape and bool(close(end, own, scale=scale_of(stacked)).all())


def _may_stack(pack: Pack, number: int) -> bool:
    """The user's own functions, and low precision, are for one network at a time."""
    is_plain = (
        not pack.manifest.file(FUNCTIONS) and pack.spec.settings.get("precision", "float32") == "float32"
    )
    return (
        is_plain and not pickling.forbidding_switch() and model_loading.entry_of(pack, number).kind == "torch"
    )


def _by_shape(
    pack: Pack, entries: np.ndarray, calls: np.ndarray
) -> Iterator[tuple[Stack, np.ndarray, list[Weights]]]:
    shapes, held = defaultdict[str, dict[int, "Weights"]](dict), 0
    for call, number in zip(calls.tolist(), entries[calls].tolist(), strict=True):
        shape, weights, size = pack.cached(("weights", number), partial(_read_weights, pack, number))
        if weights:
            shapes[shape][call], held = weights, held + size
        if held > _HELD_BYTES or call == calls[-1]:
            for shape, members in shapes.items():
                first = int(entries[next(iter(members))])
                if len(members) >= FEWEST_NETWORKS and (stack := _stack(pack, shape, first)):
                    yield stack, np.array(list(members)), list(members.values())
            shapes.clear()
            held = 0


def _read_weights(pack: Pack, number: int) -> tuple[tuple[str, Weights, int], int]:
    """A name for the network's structure and shapes, its weights if it is small, and their bytes."""
    from mlflow_spark_groups.frameworks.torch import serialization, stacking

    entry = model_loading.entry_of(pack, number)
    if entry.kind == "torch" and entry.data and len(entry.data) <= LARGEST_NETWORK:
        with suppress(Exception):  # such as a dtype that NumPy lacks
            found = serialization.tensors_of(entry.data)
            shape = digest(serialization.structure_of(entry.data) + stacking.describe(found).encode())
            weights = stacking.weights_of(found)
            size = sum(part.nbytes for part in weights) + _OVERHEAD
            return (shape, weights, size), size
    return ("", (), 0), _OVERHEAD


def _stack(pack: Pack, shape: str, number: int) -> Stack | None:
    from mlflow_spark_groups.frameworks.torch.stacking import Stack

    def make() -> tuple[Stack | None, int]:
        data = model_loading.entry_of(pack, number).data or b""
        with suppress(Exception), model_loading.scope_of(pack).entered():
            return Stack(data, pack.spec.settings), 2 * len(data)
        return None, _OVERHEAD

    return pack.cached(("stack", shape), make)
