"""Entries for models that differ only in their numbers, without compiling or pickling each.

One model is encoded with random markers for those numbers. Each group's entry is a copy of those bytes, with
its own numbers where the markers were.
"""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.training.encoder import Encoder
from mlflow_spark_groups.training.learners.fast.batch_model import PerGroup, replaced
from mlflow_spark_groups.training.learners.protocol import Fit, Fitted

# How pickle writes Python's own numbers. A marker is large, so that its integer takes all four bytes.
_PICKLED: dict[type | None, np.dtype] = {int: np.dtype("<i4"), float: np.dtype(">f8")}
_STAMPED = ("numbers", "model")


def _parts(model: Any) -> list[PerGroup]:
    parts: list[PerGroup] = []
    replaced(model, parts.append)
    return parts


def shape_of(model: Any) -> bytes | None:
    """All of a batch's model but its numbers, or None if its groups differ in more than numbers."""
    if any(part.values.dtype.kind not in "fi" for part in _parts(model)):
        return None
    return pickle.dumps(replaced(model, lambda p: (p.scalar, p.values.dtype.str, p.values.shape[1:])))


def _bytes(part: PerGroup) -> np.ndarray:
    """(groups, bytes), as an entry holds them."""
    values = np.ascontiguousarray(part.values, _PICKLED.get(part.scalar))
    return values.reshape(len(values), -1).view(np.uint8)


def _marked(model: Any, seed: int) -> Any:
    """A batch of one model of the same shape, with markers for numbers."""
    random = np.random.default_rng(seed)

    def marker(part: PerGroup) -> PerGroup:
        values = random.uniform(2**24, 2**31 - 1, (1, *part.values.shape[1:]))
        return PerGroup(values.astype(part.values.dtype), part.scalar)

    return replaced(model, marker)


class Stencil:
    def __init__(self, fit: Fit, markers: list[PerGroup]) -> None:
        assert fit.entry.flat and fit.entry.data
        self._row = Fitted.of([fit]).table
        self._shared = self._row.drop_columns(list(_STAMPED))
        self._blanks = (fit.entry.flat.numbers.tobytes(), fit.entry.data)
        # For each blank, where each part starts; -1 if it is not there.
        self._holes = [[blank.find(_bytes(part).tobytes()) for part in markers] for blank in self._blanks]

    @classmethod
    def cut(cls, encoder: Encoder, model: Any) -> Stencil | None:
        """None unless stamping gives, byte for byte, what encoding does for a second set of markers.

        It would not if the model had no compiled form, or one that computes on the numbers.
        """
        first, second = _marked(model, 0), _marked(model, 1)
        params, fits = getattr(model, "best_params_", None), []
        for marked in (first, second):
            entry = encoder.encode(replaced(marked, lambda part: part.of(0)))
            if entry.flat is None or entry.data is None:
                return None
            fits.append(Fit(entry, params=params))
        stencil = cls(fits[0], _parts(first))
        stamped, encoded = stencil.stamp(second).table, Fitted.of(fits[1:]).table
        # Arrow takes NaN, which a lookup may hold, for unequal to itself.
        numbers = [table["numbers"][0].values.to_numpy().tobytes() for table in (stamped, encoded)]
        is_sound = numbers[0] == numbers[1] and stamped.drop_columns("numbers") == encoded.drop_columns(
            "numbers"
        )
        return stencil if is_sound else None

    def stamp(self, model: Any) -> Fitted:
        parts, filled = [_bytes(part) for part in _parts(model)], []
        count = len(parts[0])
        for blank, holes in zip(self._blanks, self._holes, strict=True):
            filled.append(np.tile(np.frombuffer(blank, np.uint8), (count, 1)))
            for part, start in zip(parts, holes, strict=True):
                if start >= 0:
                    filled[-1][:, start : start + part.shape[1]] = part
        numbers, data = filled[0].view(np.float64), filled[1]
        edges, shared = np.arange(count + 1), self._shared.take(np.zeros(count, np.int64))
        stamped = {
            "numbers": pa.ListArray.from_arrays((edges * numbers.shape[1]).astype(np.int32), numbers.ravel()),
            "model": pa.Array.from_buffers(
                pa.large_binary(), count, [None, pa.py_buffer(edges * data.shape[1]), pa.py_buffer(data)]
            ),
        }
        columns = [stamped[name] if name in stamped else shared[name] for name in self._row.column_names]
        return Fitted(pa.Table.from_arrays(columns, schema=self._row.schema), np.full(count, None, object))
