"""The base class of the adapters, which also serves every library that has no adapter."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Flag, auto
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.compiled.layout import Flat
from mlflow_spark_groups.compiled.program import Builder, Columns, Head, NotCompilable
from mlflow_spark_groups.frameworks.wrappers import first_reader
from mlflow_spark_groups.pack.code import pickling
from mlflow_spark_groups.pack.code.pickling import Needs


class Form(Flag):
    """Traits of an array that change what the next step computes from the same values."""

    PLAIN = 0
    SPARSE = auto()
    STORED_ZEROS = auto()  # sparse, but a zero may be stored rather than left out
    FLOATS = auto()  # not integers, whatever the inputs are
    DOUBLES = auto()  # has a float64 column, whatever the inputs are
    SINGLES = auto()  # has a float32 column, whatever the inputs are
    MIXED = auto()  # its dtype comes from NumPy's and pandas' rules for joining columns


class Table(NamedTuple):
    """Columns of a program under construction, as a model or a pipeline's step receives them."""

    columns: Columns
    names: tuple[str, ...] | None  # None where the step receives a bare array
    form: Form = Form.PLAIN


class Sample(NamedTuple):
    """Rows as ``fit`` takes them."""

    X: Any
    y: Any
    weights: np.ndarray | None


class Framework:
    """Stores a model as a pickle, and scores it with its own methods."""

    kind = "pickle"  # the adapter's file name, which a shard records with each entry
    package = ""  # that defines the library's model classes, if its name is not `kind`
    pickled = True  # whether loading an entry runs code
    default_method = "predict"
    self_scoring = False  # True if the model has no predict of its own, only its program
    takes_columns = False  # whether `predict` also takes a dict of columns, which is quicker to cut

    def compile(self, model: Any, builder: Builder, table: Table) -> Head:
        """Add the model's preprocessing to ``builder`` and give its head, or raise ``NotCompilable``.

        Subclasses can override anything, so compile exact classes only.
        """
        raise NotCompilable(f"{type(model).__name__} has no compiled form")

    def last_step(self, model: Any) -> Any:
        """The estimator inside a compiled model that gave its head."""
        return model

    def storage(self, model: Any) -> Framework:
        """The adapter whose ``dump`` and ``load`` store a compiled model."""
        return frameworks.of(self.last_step(model))

    def dump(self, model: Any, flat: Flat | None, needs: Needs) -> bytes:
        """What must be stored beside the compiled program. Adds the packages it needs to ``needs``."""
        return pickling.dumps(model, needs)

    def load(self, data: bytes, flat: Flat | None, classes: Sequence[Any]) -> Any:
        return pickling.loads(data)

    def library_model(self, loaded: Any) -> Any:
        """What a user gets of the object that :meth:`load` gave."""
        return loaded

    def features(self, model: Any) -> list[str] | None:
        """The names of the model's input columns, if it knows them."""
        reader = first_reader(model)
        if reader is not model and (names := frameworks.of(reader).features(reader)) is not None:
            return names
        if (names := getattr(model, "feature_names_in_", None)) is None:
            return _other_names(model)
        return [str(name) for name in names]

    def null_spellings(self, model: Any) -> dict[str, str]:
        """For each text column where the model shows how training spelt a null: "none", "na" or "nan"."""
        return {}

    def categories(self, model: Any) -> Mapping[int, Sequence[Any]]:
        """For each feature that the model reads as the codes of a pandas category, the values in order."""
        return {}

    def check_fitted(self, model: Any) -> None:
        if hasattr(model, "__sklearn_tags__") and hasattr(model, "fit"):
            from sklearn.utils.validation import check_is_fitted

            check_is_fitted(model)

    def for_example(self, model: Any, example: pd.DataFrame | None) -> Any:
        """The model to pack, for a library whose models do not record their columns' types."""
        return model

    def widths(self, model: Any) -> dict[str, int]:
        """The length of each input column that holds arrays. A program reads one input per element."""
        return {}

    def examples(
        self, model: Any, features: Sequence[str], settings: Mapping[str, Any]
    ) -> Iterator[pd.DataFrame]:
        """Made-up rows that the model may accept. They are tried in turn, to learn its output's type."""
        yield pd.DataFrame(0.0, index=range(2), columns=list(features))

    def prepare(self, model: Any, settings: Mapping[str, Any]) -> Any:
        """The object to pass to :meth:`predict` in place of the model. The model must not be changed."""
        return model

    def spelling(self, name: str) -> str:
        """A column's name as the library records it."""
        return name

    def spellings(self, model: Any, names: Sequence[str]) -> list[str]:
        """The names as :meth:`features` would give them. In a wrapper, the inner estimator's library decides."""
        return list(map(frameworks.of(first_reader(model)).spelling, names))

    def classes(self, model: Any) -> Sequence[Any]:
        """A classifier's labels in the order of its probabilities; empty for other models."""
        return getattr(model, "classes_", ())

    def predict(self, model: Any, rows: pd.DataFrame, method: str, settings: Mapping[str, Any]) -> Any:
        """The model's own answer for a frame of the pack's features."""
        answer = self.call(model, rows, method)
        if method == "predict_proba" and np.shape(self.classes(model)) == (1,):
            return np.ones((len(rows), 1))  # LightGBM and XGBoost give two columns for one class
        return answer

    def call(self, model: Any, rows: pd.DataFrame, method: str) -> Any:
        """Call a method with the rows in the form that the model takes."""
        if self.features(model) is None and hasattr(model, "n_features_in_"):
            # It was fitted on an array. Left to pandas, booleans beside numbers would become objects.
            plain = all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in rows.dtypes)
            return getattr(model, method)(np.asarray(rows, np.result_type(*rows.dtypes) if plain else None))
        reader = first_reader(model)
        return getattr(model, method)(
            frameworks.of(reader).read_text(reader, self.fitted_columns(model, rows))
        )

    def read_text(self, model: Any, rows: pd.DataFrame) -> pd.DataFrame | np.ndarray:
        """The model's columns, with any text in the form that it takes."""
        if getattr(model, "is_categorical_", None) is not None:  # histogram boosting, which fails on pd.NA
            masked = (
                name for name, dtype in rows.dtypes.items() if getattr(dtype, "na_value", None) is pd.NA
            )
            return rows.astype({name: "category" for name in masked if rows[name].dtype.kind in "OU"})
        return rows

    def fitted_columns(self, model: Any, rows: pd.DataFrame) -> pd.DataFrame:
        """The columns that the model was fitted on, in its order, if it names them and all are there."""
        names, given = self.features(model), self.spellings(model, list(map(str, rows.columns)))
        if names is None or names == given or not set(names) <= set(given):
            return rows
        return rows.iloc[:, list(map(given.index, names))]

    # The rest serves training.

    def is_own(self, model: Any) -> bool:
        """False for a user's subclass, which may prepare its rows itself."""
        return type(model).__module__.startswith(f"{self.kind}.")

    def set_up(self, estimator: Any, seed: int) -> None:
        """Replace those of an estimator's defaults that do not suit thousands of fits."""

    def limit_threads(self, estimator: Any) -> None:
        """Hold an estimator to the task's cores, if its library heeds none of the usual limits."""

    def takes_categories(self, estimator: Any) -> bool:
        """Whether text is to reach the estimator as categories."""
        return self.is_own(estimator) and type(estimator).__name__.startswith("HistGradientBoosting")

    def expect_categories(self, estimator: Any, features: Sequence[Column]) -> None:
        """Set the parameters that an estimator needs for the text and categories among these."""

    def with_categories(self, estimator: Any, rows: pd.DataFrame, text: Sequence[str]) -> pd.DataFrame:
        """A group's training rows, with the values of each text column as its sorted categories."""
        # Histogram boosting has a bin for each category, so the rarest beyond that count as missing.
        most = getattr(estimator, "max_bins", None) if self.kind == "sklearn" else None
        for name in text:
            counts = rows[name].value_counts()
            kept = sorted(counts.sort_index().sort_values(ascending=False, kind="stable").index[:most])
            categories = pd.Index(kept or [""], object)  # XGBoost fails on a column without any
            rows[name] = pd.Categorical.from_codes(categories.get_indexer(rows[name]), categories)
        return rows

    def record_categories(self, model: Any, rows: pd.DataFrame, text: Sequence[str]) -> None:
        """Keep in a fitted model what :meth:`read_text` needs, if its library does not."""

    def stops_early(self, estimator: Any) -> bool:
        """Whether the estimator is set to stop early, on rows that ``fit`` must be given."""
        return False

    def validation_arguments(self, estimator: Any, sample: Sample) -> dict[str, Any]:
        """The arguments of ``fit`` that give it those rows."""
        raise NotImplementedError


def _other_names(model: Any) -> list[str] | None:
    """The input columns as CatBoost and statsmodels record them. Both make up names for an array."""
    if type(model).__module__.startswith("statsmodels."):
        data = getattr(getattr(model, "model", None), "data", None)
        if hasattr(data, "formula"):  # it finds its columns by name, and records the terms made from them
            return None
        names, made_up = getattr(data, "xnames", None), r"const|x\d+"
        is_named = isinstance(getattr(data, "orig_exog", None), pd.DataFrame)
    else:
        names, made_up, is_named = getattr(model, "feature_names_", None), r"\d+", False
    if not isinstance(names, list | tuple | np.ndarray | pd.Index) or not all(
        isinstance(n, str) for n in names
    ):
        return None
    return list(map(str, names)) if is_named or not all(re.fullmatch(made_up, n) for n in names) else None
