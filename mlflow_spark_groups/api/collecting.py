"""Fitted models, one by one, into shards. What training would have learnt from data is learnt from them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.compiled import layout
from mlflow_spark_groups.errors import GroupsError, InputError
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.pack import groups
from mlflow_spark_groups.pack import keys as keyed
from mlflow_spark_groups.pack.columns import Column, as_names, is_loose, locate, names
from mlflow_spark_groups.pack.manifest import Spec
from mlflow_spark_groups.pack.writer import BLOCK, Part, Shard, ShardWriter, agree
from mlflow_spark_groups.scoring.own import PREDICTION, Predictor, describe_outputs, veto
from mlflow_spark_groups.scoring.results import PROBA


class Collector:
    def __init__(
        self,
        calling: Spec,
        functions: Mapping[str, Any],
        keys: list[str],
        features: Any,
        order_by: list[str],
        example: Any,
    ) -> None:
        self.spec, self.facts = calling, dict[str, str]()
        self._settings = calling.settings | dict(functions)
        self._keys, self._features, self._order_by = keys, features, order_by
        self._example = example if isinstance(example, pd.DataFrame) else None
        self._part, self._probed = Part(), set[type]()

    def collect(self, pairs: Iterable[tuple[Any, Any]]) -> Iterator[Shard | Part]:
        part, keys, reasons = self._part, [], []
        writer = ShardWriter(part, self.spec.scoring_only)
        waiting, size = list[entries.Entry](), 0
        for key, model in pairs:
            keys.append(key if isinstance(key, tuple) else (key,))
            if len(keys[-1]) != len(self._keys):
                raise InputError(
                    f"The key {key!r} does not fit group_by={self._keys}. Give one value per column."
                )
            if len(keys) == 1:
                self._learn_columns(model)
            waiting.append(self._encode(key, model, first=len(keys) == 1))
            reasons.append(waiting[-1].not_compiled)
            if (size := size + waiting[-1].nbytes) >= BLOCK:
                yield from writer.add(entries.to_table(waiting))
                waiting, size = [], 0
        if not keys:
            raise InputError("There are no models to pack. Check what made the mapping or the stream.")
        yield from writer.add(entries.to_table(waiting))
        yield from writer.close()
        values = [
            keyed.to_arrow(list(own), name)
            for own, name in zip(zip(*keys, strict=True), self._keys, strict=True)
        ]
        columns = [
            keyed.key_column(name, own.type, loose=self._is_loose(name))
            for own, name in zip(values, self._keys, strict=True)
        ]
        self.spec = replace(self.spec, keys=columns)
        canonical = [keyed.canonical(own, column) for own, column in zip(values, columns, strict=True)]
        facts = {"entry": np.arange(len(keys)), "status": "ok", "origin": "packed", "not_compiled": reasons}
        part.records.append(groups.records(columns, canonical, len(keys), **facts))
        yield part

    def _is_loose(self, name: str) -> bool:
        return self._example is not None and name in self._example and is_loose(self._example[name].dtype)

    def _learn_columns(self, model: Any) -> None:
        framework, example = frameworks.of(model), self._example
        listed = framework.features(model) if self._features is None else self._features
        if listed is None and example is not None:
            listed = [name for name in example.columns if name not in self._keys + self._order_by]
        if listed is None and not self.spec.has_predict:
            raise InputError(
                f"{type(model).__name__} does not name its input columns. Pass features=[...], in the order "
                "in which it was fitted."
            )
        widths = framework.widths(model)

        def describe(name: str) -> Column:
            if name in widths:
                return Column(name, "array", width=widths[name])
            if example is None:
                return Column(name)
            values = example.iloc[:, locate([name], example.columns.tolist())[0]]
            is_nested = values.dtype == object and np.ndim(values.iloc[0]) > 0
            if is_nested:
                return Column(name, "array")
            column = Column.of(name, pa.array(values, from_pandas=True).type, self._is_loose(name))
            return Column(name) if column.type == "string" else column  # None stays None for these models

        features = [describe(name) for name in as_names("features", listed)]
        self.spec = replace(
            self.spec, features=features, order_by=[describe(name) for name in self._order_by]
        )
        self.facts = {"models": type(model).__name__, "features": ", ".join(names(features))[:1000]}
        self._part.method = self.spec.method or (
            "predict" if self.spec.has_predict else framework.default_method
        )

    def _encode(self, key: Any, model: Any, first: bool) -> entries.Entry:
        spec = self.spec
        part = self._part
        subject = f"The model of key {key!r}" if self._keys else "The model"
        try:
            self._check(model)
            entry = entries.encode(
                model, spec.program_inputs, part.modules, scoring_only=spec.scoring_only, veto=veto(spec)
            )
            entry = entry._replace(classes=()) if spec.has_predict else entry
            if not first and bool(entry.classes) != bool(part.classes):
                raise InputError("Classifiers and other models are mixed. Keep them in separate packs.")
            part.classes.update(entry.classes)
            if entry.flat and not entry.classes:
                width = int(entry.flat.code[layout.SCORES])
                part.outputs = agree(
                    part.outputs, [Column(PREDICTION, "double", width=width if width > 1 else None)]
                )
            elif not entry.classes and type(model) not in self._probed:
                self._probed.add(type(model))
                part.outputs = agree(part.outputs, self._probe(key, model))
        except Exception as error:
            cause = str(error) if isinstance(error, GroupsError) else f"{type(error).__name__}: {error}"
            raise InputError(f"{subject} cannot be packed. {cause}") from error
        return entry

    def _check(self, model: Any) -> None:
        if self.spec.has_predict:
            return
        framework, features = frameworks.of(model), names(self.spec.features)
        if not framework.self_scoring and not hasattr(model, self._part.method):
            raise InputError(
                f"{type(model).__name__} has no method {self._part.method!r}. Pass method= or predict=."
            )
        framework.check_fitted(model)
        own = framework.features(model)
        if own is not None and not set(own) <= set(map(framework.spelling, features)):
            raise InputError(
                f"It was fitted on {own}, but the features are {features}. Name them all in features."
            )
        if own is None and getattr(model, "n_features_in_", len(features)) != len(features):
            raise InputError(
                f"It was fitted on {model.n_features_in_} features, but they are {features}. Name them all."
            )

    def _probe(self, key: Any, model: Any) -> list[Column]:
        """What the model gives for the input example or, without one, for made-up rows."""
        spec, framework = self.spec, frameworks.of(model)
        shown = names(spec.features)
        if spec.has_predict:
            shown = list(dict.fromkeys([*self._keys, *shown, *self._order_by]))
        predictor, cause = Predictor.of(model, self._settings), ""
        keys = dict(zip(self._keys, key if isinstance(key, tuple) else (key,), strict=True))
        for rows in (
            framework.examples(model, shown, self._settings) if self._example is None else [self._example]
        ):
            try:
                sample = rows.assign(**keys)[shown].reset_index(drop=True)
                answers = predictor(sample.copy(), self._part.method)
                if spec.has_predict:
                    self._part.whole_groups |= predictor.depends_on_other_rows(sample, answers)
                return describe_outputs(answers)
            except Exception as error:
                cause = cause or f"{type(error).__name__}: {error}"
        if self._example is not None:
            raise InputError(f"It fails on input_example: {cause}")
        if framework.default_method != "predict" or self._part.method == PROBA:
            raise InputError(
                f"What it returns is unknown ({cause}). Pass input_example: a few rows in pandas."
            )
        return [Column(PREDICTION, "double")]  # scoring says so if the model gives anything else
