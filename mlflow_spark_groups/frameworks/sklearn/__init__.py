"""scikit-learn: its pipelines, linear models and trees as programs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sklearn.pipeline import Pipeline

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.compiled.layout import Flat
from mlflow_spark_groups.compiled.program import Builder, Head
from mlflow_spark_groups.frameworks.base import Framework, Table
from mlflow_spark_groups.frameworks.sklearn import boosting, linear, trees
from mlflow_spark_groups.frameworks.sklearn.tables import check_fit
from mlflow_spark_groups.frameworks.sklearn.transformers import compile_transformers

HEADS = {**linear.HEADS, **trees.HEADS, **boosting.HEADS}
SEARCHES = {"GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV"}


class ScikitLearn(Framework):
    kind = "sklearn"

    def compile(self, model: Any, builder: Builder, table: Table) -> Head:
        kind = type(model)
        if not kind.__module__.startswith("sklearn."):
            return super().compile(model, builder, table)
        if kind is Pipeline:
            if self.features(model) is None and hasattr(model, "n_features_in_"):
                table = table if table.names is None else Table(table.columns, None)  # it gets an array
            table = compile_transformers(model.steps[:-1], builder, table)
            inner = model.steps[-1][1]
        elif kind.__name__ in SEARCHES and hasattr(model, "best_estimator_"):
            inner = model.best_estimator_
        elif kind.__name__ not in HEADS:
            return super().compile(model, builder, table)
        else:
            check_fit(model, table)
            return HEADS[kind.__name__](model, builder, table)
        return frameworks.of(inner).compile(inner, builder, table)

    def dump(self, model: Any, flat: Flat | None, seen: set[str]) -> bytes:
        return super().dump(_toggle_echoes(model, flat), flat, seen)

    def load(self, data: bytes, flat: Flat | None, classes: Sequence[Any]) -> Any:
        return _toggle_echoes(super().load(data, flat, classes), flat)


def _toggle_echoes(model: Any, flat: Flat | None) -> Any:
    if flat is None or type(model).__name__ not in boosting.HISTOGRAMS:
        return model
    return boosting.toggle_echoes(model, trees.trees_of(flat))


FRAMEWORK = ScikitLearn()
