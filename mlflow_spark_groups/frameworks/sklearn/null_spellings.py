"""How a null among text was spelt in training, as far as fitted encoders and imputers show it."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

from mlflow_spark_groups.frameworks.wrappers import unwrap

Names = list[str | None]  # of a step's columns; None for one that is no longer an input column


def _spelling(value: Any) -> str | None:
    if value is None or value is pd.NA:
        return "none" if value is None else "na"
    return "nan" if isinstance(value, float) and value != value else None


def null_spellings(model: Any, features: list[str]) -> dict[str, str]:
    # An encoder records the nulls that it met. An imputer only says which it expects, so it counts second.
    met: dict[str | None, set[str | None]] = defaultdict(set)
    expected: dict[str | None, set[str | None]] = defaultdict(set)

    def follow(step: Any, names: Names) -> Names:
        """Note what a step shows, and give the names of its output; none if they are not known."""
        if not names or isinstance(step, str | None) or (type(step) is FunctionTransformer and not step.func):
            return names
        made: Names = []
        if isinstance(step, Pipeline):
            for _, member in step.steps:
                names = follow(member, names)
            return names
        if isinstance(step, ColumnTransformer):
            for name, member, _ in step.transformers_:
                if width := step.output_indices_[name].stop - step.output_indices_[name].start:
                    part = follow(member, [names[i] for i in step._transformer_to_input_indices[name]])
                    made += part + [None] * (width - len(part))
        elif isinstance(step, FeatureUnion):
            for _, member in step.transformer_list:
                follow(member, names)
        elif isinstance(step, SimpleImputer):
            for name, fill in zip(names, step.statistics_, strict=True):
                if step.statistics_.dtype == object:
                    expected[name].add(_spelling(step.missing_values))
                if _spelling(fill) != "nan" or step.keep_empty_features:
                    made.append(name)
            made += [None] * (len(step.indicator_.features_) if step.add_indicator else 0)
        elif type(step).__module__.startswith("sklearn.preprocessing.") and hasattr(step, "categories_"):
            for name, categories in zip(names, step.categories_, strict=True):
                if categories.dtype == object:
                    met[name].update(filter(None, map(_spelling, categories)))
        elif (inner := getattr(step, "_preprocessor", unwrap(step))) is not None:
            follow(inner, names)
        return made

    follow(model, list(features))
    found = {name: met[name] or expected[name] - {None} for name in features}
    return {name: str(*spellings) for name, spellings in found.items() if len(spellings) == 1}
