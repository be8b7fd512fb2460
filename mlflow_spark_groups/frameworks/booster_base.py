"""The base class of the LightGBM and XGBoost adapters."""

from __future__ import annotations

import copyreg
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlflow_spark_groups.compiled.layout import Flat, trees_of
from mlflow_spark_groups.compiled.program import REFUSE, Builder, NotCompilable, Op, Trees
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.frameworks.base import Framework, Table
from mlflow_spark_groups.frameworks.sklearn.encoders import look_up
from mlflow_spark_groups.frameworks.sklearn.step_inputs import numbers
from mlflow_spark_groups.pack.code import pickling
from mlflow_spark_groups.pack.code.pickling import Needs

_LARGEST_CODE = 4096
_last_compiled = threading.local()  # a booster and its state, from `compile` to the `dump` that follows it


def saved_state(booster: Any) -> dict[str, Any]:
    """What a pickle holds of a booster. Saving takes a tenth as long as fitting, so the pickle reuses this."""
    _last_compiled.pair = booster, booster.__getstate__()
    return _last_compiled.pair[1]


class _Pickler(pickling.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        booster, state = getattr(_last_compiled, "pair", (self, None))
        if obj is booster:
            return copyreg.__newobj__, (type(booster),), state  # type: ignore[attr-defined]
        return super().reducer_override(obj)


class BoosterFramework(Framework):
    """A library with a ``Booster``, scikit-learn estimators around it, and pandas categories as codes."""

    def guessed_fields(self, trees: Trees) -> Iterable[tuple[bytes, bytes]]:
        """Labels in the library's saved model, in their order, each with a guess at the bytes after it.

        Stored packs depend on the guesses, so they can change only with the version of the format.
        """
        raise NotImplementedError

    def dump(self, model: Any, flat: Flat | None, needs: Needs) -> bytes:
        stream = pickling.dumps(model, needs, kind=_Pickler if flat else pickling.Pickler)
        vars(_last_compiled).clear()
        return self._xor_with_guesses(stream, flat)

    def load(self, data: bytes, flat: Flat | None, classes: Sequence[Any]) -> Any:
        return pickling.loads(self._xor_with_guesses(data, flat))

    def _xor_with_guesses(self, stream: bytes, flat: Flat | None) -> bytes:
        """XOR a pickle with the guessed fields. Right guesses become zeros, which saves about 30% once compressed.

        A second XOR restores the pickle, so a wrong guess only costs space.
        """
        if flat is None:
            return stream
        mask, at = bytearray(len(stream)), 0
        for label, guess in self.guessed_fields(trees_of(flat)):
            found = stream.find(label, at)
            at = found + len(label) + len(guess)
            if found < 0 or at > len(stream):
                break
            mask[at - len(guess) : at] = guess
        return (np.frombuffer(stream, np.uint8) ^ np.frombuffer(mask, np.uint8)).tobytes()

    def invoke(self, model: Any, rows: pd.DataFrame | np.ndarray, method: str) -> Any:
        return getattr(model, method)(rows)

    def takes_categories(self, estimator: Any) -> bool:
        return self.is_own(estimator)

    def columns(self, model: Any, table: Table, fitted: int) -> list[int]:
        """The columns that the model reads, if it was fitted on these."""
        name, names = type(model).__name__, self.features(model)
        if fitted != len(table.columns):
            raise NotCompilable(f"{name} was fitted on another number of features")
        if table.names is not None and names is not None and names != list(map(self.spelling, table.names)):
            raise NotCompilable(f"{name} names its columns otherwise")
        return list(numbers(model, table))

    def call(self, model: Any, rows: pd.DataFrame, method: str) -> Any:
        """Spark and JSON lose pandas categories, so restore them for the columns that the model recorded."""
        if not hasattr(model, method):
            raise InputError(f"{type(model).__name__} has no {method}. Use method='predict'.")
        rows = self.fitted_columns(model, rows)
        if not self.is_own(model):
            return self.invoke(model, rows, method)
        try:
            categories = self.categories(model)
        except NotCompilable:  # the model does not say, so the caller's dtypes stand
            return self.invoke(model, self.read_text(model, rows), method)
        if _are_misplaced(categories, rows):
            return self.invoke(model, self.read_text(model, rows), method)
        rows = rows.copy(deep=False)
        for i, dtype in enumerate(rows.dtypes):
            if i in categories:
                rows.isetitem(i, _as_category(rows.iloc[:, i], categories[i]))
            elif isinstance(dtype, pd.CategoricalDtype | np.dtypes.ObjectDType):
                rows.isetitem(i, rows.iloc[:, i].astype(object).to_numpy(np.float64, na_value=np.nan))
        if not categories and self.features(model) is None:
            return self.invoke(model, rows.to_numpy(np.float64, na_value=np.nan), method)
        return self.invoke(model, rows, method)


def _are_misplaced(categories: Mapping[int, Sequence[Any]], rows: pd.DataFrame) -> bool:
    """Whether text categories are recorded for a column of numbers, while a column of text has none."""
    is_text = [dtype.kind in "OU" for dtype in rows.dtypes]
    return any(text and i not in categories for i, text in enumerate(is_text)) and any(
        not is_text[i] and any(isinstance(value, str) for value in values) and rows.iloc[:, i].notna().any()
        for i, values in categories.items()
    )


def _as_category(column: pd.Series, categories: Sequence[Any]) -> pd.Categorical:
    """Values that training did not see stay, for the library to treat as it does."""
    values, seen = column.astype(object), set(categories)
    unseen = [value for value in values.dropna().unique() if value not in seen]
    return pd.Categorical(
        values, categories=pd.Index(categories).append(pd.Index(unseen)) if unseen else categories
    )


def read_categories(
    builder: Builder,
    columns: list[int],
    trees: Trees,
    categories: Mapping[int, Sequence[Any]],
    unknown: float,
) -> list[int]:
    """Replace each categorical column by its codes."""
    columns = columns.copy()
    for i, values in categories.items():
        columns[i] = look_up(builder, columns[i], list(values), list(range(len(values))), unknown, np.nan)
    for i, largest in _largest_codes(trees, categories).items():
        if largest > _LARGEST_CODE:
            raise NotCompilable(f"a categorical feature has codes above {_LARGEST_CODE}")
        # This column already holds codes. Those in no split's set all go the same way, so they are clipped.
        # A fraction is refused, which leaves that row to the library.
        inside = builder.add(Op.AT_MOST, builder.add(Op.AT_LEAST, [columns[i]], -1), largest + 1)
        codes = range(-1, largest + 2)
        columns[i] = builder.lookup(inside[0], codes, codes, missing=np.nan, unknown=REFUSE)
    return columns


def _largest_codes(trees: Trees, skipped: Iterable[int]) -> dict[int, int]:
    largest: dict[int, int] = {}
    for node, members in trees.categories.items():
        if (feature := int(trees.feature[node])) not in skipped:
            largest[feature] = max(largest.get(feature, 0), int(members.max(initial=0)))
    return largest
