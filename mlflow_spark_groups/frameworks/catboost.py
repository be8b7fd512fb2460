"""CatBoost: its models are pickled. It takes categories as plain text, and refuses nulls among them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import pandas as pd

from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.frameworks.base import Framework, Sample

NULL = "<null>"  # the category that stands for a missing value
_MARK = "null_category"  # in the metadata of a model that was trained with it
_COLUMN_LISTS = ("cat_features", "text_features", "embedding_features")
_LOGGING = {"verbose", "silent", "logging_level", "verbose_eval"}
_STOPPING = ("early_stopping_rounds", "od_wait", "od_pval", "od_type", "use_best_model")


def _threads() -> dict[str, int]:
    """CatBoost ignores OpenMP's limit, so it is given the one that a Spark task sets for joblib."""
    cores = os.environ.get("LOKY_MAX_CPU_COUNT", "")
    return {"thread_count": int(cores)} if cores.isdecimal() else {}


def _named(listed: Sequence[str | int] | None, names: Sequence[str]) -> list[str]:
    return [each if isinstance(each, str) else names[each] for each in (() if listed is None else listed)]


def _spelt(rows: pd.DataFrame, listed: Sequence[str | int] | None) -> pd.DataFrame:
    """CatBoost hashes an integer as its digits, and refuses the float that a null makes of it."""

    def spell(cell: object) -> object:
        return NULL if pd.isna(cell) else int(cell) if isinstance(cell, float) and cell.is_integer() else cell

    rows = rows.copy(deep=False)
    for name in _named(listed, list(rows.columns)):
        rows[name] = pd.Series(list(map(spell, rows[name])), rows.index, object)
    return rows


class CatBoost(Framework):
    kind = "catboost"

    def set_up(self, estimator: Any, seed: int) -> None:
        given = estimator.get_params()
        # It copies lists as it hands them out, which scikit-learn's `clone` refuses. Tuples stay as they are.
        settings: dict[str, Any] = {name: tuple(given[name]) for name in _COLUMN_LISTS if name in given}
        if given.keys().isdisjoint({"allow_writing_files", "train_dir", "save_snapshot"}):
            settings["allow_writing_files"] = False
        if given.keys().isdisjoint(_LOGGING):
            settings["verbose"] = False
        if given.keys().isdisjoint({"random_seed", "random_state"}):
            settings["random_state"] = seed
        estimator.set_params(**settings)

    def limit_threads(self, estimator: Any) -> None:
        for name, cores in _threads().items():
            if not 0 < estimator.get_params().get(name, 0) <= cores:
                estimator.set_params(**{name: cores})

    def takes_categories(self, estimator: Any) -> bool:
        return self.is_own(estimator)

    def expect_categories(self, estimator: Any, features: Sequence[Column]) -> None:
        given, names = estimator.get_params(), [column.name for column in features]
        listed = {name for parameter in _COLUMN_LISTS for name in _named(given.get(parameter), names)}
        if more := [c.name for c in features if c.type in ("string", "category") and c.name not in listed]:
            estimator.set_params(cat_features=(*_named(given.get("cat_features"), names), *more))

    def with_categories(self, estimator: Any, rows: pd.DataFrame, text: Sequence[str]) -> pd.DataFrame:
        return _spelt(rows, estimator.get_param("cat_features"))

    def record_categories(self, model: Any, rows: pd.DataFrame, text: Sequence[str]) -> None:
        model.get_metadata()[_MARK] = NULL

    def read_text(self, model: Any, rows: pd.DataFrame) -> pd.DataFrame:
        return _spelt(rows, model.get_cat_feature_indices()) if _MARK in model.get_metadata() else rows

    def stops_early(self, estimator: Any) -> bool:
        return self.is_own(estimator) and any(map(estimator.get_params().get, _STOPPING))

    def validation_arguments(self, estimator: Any, sample: Sample) -> dict[str, Any]:
        from catboost import Pool

        columns = {name: estimator.get_param(name) for name in _COLUMN_LISTS}
        lists = {name: list(listed) for name, listed in columns.items() if listed}
        return {"eval_set": [Pool(sample.X, sample.y, weight=sample.weights, **lists)]}

    def call(self, model: Any, rows: pd.DataFrame, method: str) -> Any:
        if not (self.is_own(model) and method in ("predict", "predict_proba") and self.features(model)):
            return super().call(model, rows, method)
        return getattr(model, method)(self.read_text(model, self.fitted_columns(model, rows)), **_threads())


FRAMEWORK = CatBoost()
