"""scikit-learn: its pipelines, linear models and trees as programs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pandas as pd
from sklearn.pipeline import Pipeline

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.compiled.layout import Flat, trees_of
from mlflow_spark_groups.compiled.program import Builder, Head
from mlflow_spark_groups.frameworks.base import Framework, Table
from mlflow_spark_groups.frameworks.known_attributes import require_known
from mlflow_spark_groups.frameworks.sklearn import (
    gradient_boosting,
    linear,
    networks,
    null_spellings,
    serialization,
    trees,
    unsupervised,
)
from mlflow_spark_groups.frameworks.sklearn.step_inputs import check_fit
from mlflow_spark_groups.frameworks.sklearn.transformers import compile_transformers
from mlflow_spark_groups.frameworks.wrappers import first_reader
from mlflow_spark_groups.pack.code.pickling import Needs
from mlflow_spark_groups.pack.old import histograms

HEADS = {**linear.HEADS, **trees.HEADS, **gradient_boosting.HEADS, **networks.HEADS, **unsupervised.HEADS}
SEARCHES = {"GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV"}


def _inner(model: Any) -> Any:
    """The estimator that answers for a pipeline or a search, else None."""
    kind = type(model)
    if kind is Pipeline:
        return model.steps[-1][1]
    is_search = kind.__module__.startswith("sklearn.") and kind.__name__ in SEARCHES
    return getattr(model, "best_estimator_", None) if is_search else None


class ScikitLearn(Framework):
    kind = "sklearn"

    def compile(self, model: Any, builder: Builder, table: Table) -> Head:
        kind = type(model)
        if kind is Pipeline:
            if self.features(model) is None and hasattr(model, "n_features_in_"):
                table = table if table.names is None else Table(table.columns, None)  # it gets an array
            table = compile_transformers(model.steps[:-1], builder, table)
        if (inner := _inner(model)) is not None:
            require_known(model)
            return frameworks.of(inner).compile(inner, builder, table)
        if not kind.__module__.startswith("sklearn.") or kind.__name__ not in HEADS:
            return super().compile(model, builder, table)
        check_fit(model, table)
        return HEADS[kind.__name__](model, builder, table)

    def last_step(self, model: Any) -> Any:
        return model if (inner := _inner(model)) is None else self.last_step(inner)

    def null_spellings(self, model: Any) -> dict[str, str]:
        return null_spellings.null_spellings(model, self.features(model) or [])

    def call(self, model: Any, rows: pd.DataFrame, method: str) -> Any:
        last = self.last_step(model)
        is_booster = frameworks.of(last).kind in ("lightgbm", "xgboost")
        if is_booster and last is first_reader(model) and method in ("predict", "predict_proba"):
            return frameworks.of(last).call(last, rows, method)  # which restores its pandas categories
        return super().call(model, rows, method)

    def _has_histograms(self, model: Any) -> bool:
        return type(self.last_step(model)).__name__ in gradient_boosting.HISTOGRAMS

    def storage(self, model: Any) -> Framework:
        # Histogram boosting shares no large array with its program, so a plain pickle is as small.
        return frameworks.named("pickle") if self._has_histograms(model) else super().storage(model)

    def dump(self, model: Any, flat: Flat | None, needs: Needs) -> bytes:
        return super().dump(model, flat, needs) if flat is None else serialization.dump(model, flat, needs)

    def load(self, data: bytes, flat: Flat | None, classes: Sequence[Any]) -> Any:
        if flat is None:
            return super().load(data, flat, classes)
        model = serialization.load(data, flat)
        if self._has_histograms(model):  # only format 1 wrote these under this kind
            histograms.restore_nodes(self.last_step(model), trees_of(flat))
        return model


FRAMEWORK = ScikitLearn()
