"""scikit-learn: its pipelines, linear models and trees as programs."""

from __future__ import annotations

from typing import Any

from sklearn.pipeline import Pipeline

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.compiled.program import Builder, Head, NotCompilable
from mlflow_spark_groups.frameworks.base import Framework, Table
from mlflow_spark_groups.frameworks.sklearn import linear, trees
from mlflow_spark_groups.frameworks.sklearn.transformers import compile_transformer

_HEADS = {**linear.HEADS, **trees.HEADS}
_SEARCHES = {"GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV"}


class ScikitLearn(Framework):
    kind = "sklearn"

    def compile(self, model: Any, builder: Builder, table: Table) -> Head:
        kind = type(model)
        if not kind.__module__.startswith("sklearn."):
            return super().compile(model, builder, table)
        if kind is Pipeline:
            for _, step in model.steps[:-1]:
                table = compile_transformer(step, builder, table)
            inner = model.steps[-1][1]
        elif kind.__name__ in _SEARCHES and hasattr(model, "best_estimator_"):
            inner = model.best_estimator_
        elif kind.__name__ not in _HEADS:
            return super().compile(model, builder, table)
        elif model.n_features_in_ != len(table.columns):
            raise NotCompilable(f"{kind.__name__} was fitted on another number of features")
        else:
            return _HEADS[kind.__name__](model, builder, table.columns)
        return frameworks.of(inner).compile(inner, builder, table)


FRAMEWORK = ScikitLearn()
