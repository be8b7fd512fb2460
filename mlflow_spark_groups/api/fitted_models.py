"""Fitted models, one by one, into shards. What training would have learnt from data is learnt from them."""

from __future__ import annotations

import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.api import provenance
from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import Column, names, parts_of
from mlflow_spark_groups.columns.conversion import NULLS, UNSEEN, dense_vectors
from mlflow_spark_groups.columns.names import as_names, locate
from mlflow_spark_groups.columns.values import Values
from mlflow_spark_groups.compiled import layout
from mlflow_spark_groups.errors import GroupsError, InputError, UnusableModelError
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.frameworks.verification import disagreement
from mlflow_spark_groups.internals.pandas import columns_of
from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.builder import BLOCK, Part, Shard, ShardWriter, agree, store_shards
from mlflow_spark_groups.pack.code import pickling
from mlflow_spark_groups.pack.manifest import FUNCTIONS, WIDENED, Spec
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring.dependence import NETWORK_ROWS, dependence_of
from mlflow_spark_groups.scoring.predictor import MISMATCH, PREDICTION, Predictor, describe_outputs, veto
from mlflow_spark_groups.scoring.results import PROBA
from mlflow_spark_groups.storage.store import Store
from mlflow_spark_groups.training.fingerprints import digest

MADE_UP_ROWS = 400  # on which a model is tried without an example: enough to show a year's lag in daily rows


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
        self._functions, self._sources = functions, set[str]()
        self._compiled, self._mismatched = Counter[type](), False

    def store(self, pairs: Iterable[tuple[Any, Any]], store: Store) -> Part:
        (part,) = store_shards(self.collect(pairs), store)
        if self._mismatched:
            (part,) = store_shards(self._without_programs(part, store), store)
        self.spec = replace(self.spec, functions_digest=digest(self._functions) if self._functions else None)
        return part

    def _without_programs(self, written: Part, store: Store) -> Iterator[Shard | Part]:
        """Write the shards again after a compiled form failed its check. A stream of models cannot be replayed."""
        part = replace(written, shards=[], unpacked_bytes=0)
        writer, reasons = (
            ShardWriter(part, scoring_only=False),
            written.records[0]["not_compiled"].to_pylist(),
        )
        for shard in written.shards:
            for batch in pq.ParquetFile(io.BytesIO(store.get(shard.name))).iter_batches(max(shard.blocks)):
                rewritten = [entries.from_table(batch, row) for row in range(len(batch))]
                for row, entry in enumerate(rewritten):
                    if entry.flat:
                        with pickling.decoding(part.modules):
                            model = entries.decode(entry)
                        rewritten[row] = entries.encode(
                            model, self.spec.program_inputs, part.modules, veto=MISMATCH
                        )
                        reasons[writer.count + row] = rewritten[row].not_compiled
                yield from writer.add(entries.to_table(rewritten).append_column(WIDENED, batch[WIDENED]))
        yield from writer.close()
        part.records = [groups_table.replace(written.records[0], not_compiled=reasons)]
        yield part

    def collect(self, pairs: Iterable[tuple[Any, Any]]) -> Iterator[Shard | Part]:
        part, keys, reasons = self._part, [], []
        writer = ShardWriter(part, self.spec.scoring_only)
        waiting, widened, size = list[entries.Entry](), list[str | None](), 0

        def write() -> Iterator[Shard]:
            return writer.add(
                entries.to_table(waiting).append_column(WIDENED, pa.array(widened, pa.string()))
            )

        for key, model in pairs:
            keys.append(key if isinstance(key, tuple) else (key,))
            if len(keys[-1]) != len(self._keys):
                raise InputError(
                    f"The key {key!r} does not fit group_by={self._keys}. Give one value per column."
                )
            source = provenance.source_of(model)
            if len(keys) == 1:
                self._learn_columns(model, source and source[0])
            if source:
                self._follow(source[0])
            floats = source[0].widened(source[1]) if source else []
            widened.append(json.dumps(floats) if floats else None)
            waiting.append(self._encode(key, model, first=len(keys) == 1))
            reasons.append(waiting[-1].not_compiled)
            if (size := size + waiting[-1].nbytes) >= BLOCK:
                yield from write()
                waiting, widened, size = [], [], 0
        if not keys:
            raise InputError("There are no models to pack. Check what made the mapping or the stream.")
        yield from write()
        yield from writer.close()
        values = [
            keyed.to_arrow(list(own), name)
            for own, name in zip(zip(*keys, strict=True), self._keys, strict=True)
        ]
        columns = [
            keyed.key_column(name, own.type, self._dtype(name))
            for own, name in zip(values, self._keys, strict=True)
        ]
        self.spec = replace(self.spec, keys=columns)
        canonical = [keyed.canonical(own, column) for own, column in zip(values, columns, strict=True)]
        facts = {"entry": np.arange(len(keys)), "status": "ok", "origin": "packed", "not_compiled": reasons}
        part.records.append(groups_table.records(columns, canonical, len(keys), **facts))
        yield part

    def _dtype(self, name: str) -> Any:
        return self._example[name].dtype if self._example is not None and name in self._example else None

    def _follow(self, source: Pack) -> None:
        """Call a model that was taken from a pack as that pack does, unless the user has said how."""
        if source.identity in self._sources:
            return
        self._sources.add(source.identity)
        theirs = source.spec
        has_functions = source.manifest.file(FUNCTIONS)
        is_unusual = has_functions or theirs.method not in ("predict", "forward", PROBA)
        if is_unusual and not (self._functions or self.spec.method):
            how = "its own functions" if has_functions else f"method={theirs.method!r}"
            raise InputError(
                f"These models come from a pack that calls them through {how}, and would now be called otherwise. "
                "Pass the same predict, method, preprocess or postprocess again, or log the loaded pack itself."
            )
        known = {column.name: column for column in theirs.features}
        for column in self.spec.features:
            if column.name in known and column.differs_from(known[column.name]):
                raise InputError(
                    f"The models come from packs that were trained on different types of {column.name!r}: "
                    f"{column.form} and {known[column.name].form}. Keep them in separate packs."
                )
        features = [known.get(c.name, c) if c.type == "any" else c for c in self.spec.features]
        self.spec = replace(
            self.spec,
            features=features,
            order_by=self.spec.order_by or theirs.order_by,
            whole_groups=self.spec.whole_groups or theirs.whole_groups,
            settings=theirs.settings | self.spec.settings,
        )
        self._settings = self.spec.settings | dict(self._functions)

    def _learn_columns(self, model: Any, source: Pack | None) -> None:
        framework, example = frameworks.of(model), self._example
        inherited = (
            {column.name: column for column in (*source.spec.features, *source.spec.order_by)}
            if source
            else {}
        )
        listed = names(source.spec.features) if source and self._features is None else self._features
        if listed is None and (listed := framework.features(model)):
            if self.spec.has_predict:  # the function may add columns itself, such as statsmodels' constant
                listed = [name for name in listed if name != "const"]
            if example is not None:  # LightGBM rewrites names, and the example has the true ones
                true_names = dict(
                    zip(framework.spellings(model, list(map(str, example))), example, strict=True)
                )
                listed = [name if name in example else true_names.get(name, name) for name in listed]
        if listed is None and example is not None:
            listed = [name for name in example.columns if name not in self._keys + self._order_by]
        if listed is None and not self.spec.has_predict:
            raise InputError(
                f"{type(model).__name__} does not name its input columns. Pass features=[...], in the order "
                "in which it was fitted."
            )
        widths = framework.widths(model)

        def describe(name: str) -> Column:
            if name in inherited:
                return inherited[name]
            if name in widths:
                return Column(name, "array", width=widths[name])
            if example is None:
                return Column(name)
            values = example.iloc[:, locate([name], example.columns.tolist())[0]]
            if values.dtype == object and any(np.ndim(cell) for cell in dense_vectors(values.to_numpy())[:1]):
                return Column(name, "array")
            column = Column.of(name, pa.array(values, from_pandas=True).type, values.dtype)
            if column.type != "string" or values.dtype != object:
                return column
            nulls = values[values.isna()].tolist()
            spelling = next((word for word, null in NULLS.items() if nulls and nulls[0] is null), "nan")
            return replace(column, null=spelling if nulls else UNSEEN)

        features = [describe(name) for name in as_names("features", listed)]
        if example is not None and not (widths or inherited) and framework.features(model) is None:
            cells = {
                c.name: dense_vectors(example[c.name].to_numpy())[0] for c in features if c.type == "array"
            }
            spread = [
                replace(c, width=np.size(cells[c.name]), spread=True) if c.name in cells else c
                for c in features
            ]
            if getattr(model, "n_features_in_", None) == len(parts_of(spread)):  # it was fitted on a matrix
                features = spread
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
            if not spec.has_predict:
                model = frameworks.of(model).for_example(model, self._example)
                self._learn_nulls(model)
            self._check(model)
            entry = entries.encode(
                model, spec.program_inputs, part.modules, scoring_only=spec.scoring_only, veto=veto(spec)
            )
            self._verify(model, entry)
            entry = entry._replace(classes=()) if spec.has_predict else entry
            if not first and bool(entry.classes) != bool(part.classes):
                raise InputError("Classifiers and other models are mixed. Keep them in separate packs.")
            part.classes.update(entry.classes)
            if entry.flat and not entry.classes:
                width = int(entry.flat.code[layout.SCORES])
                part.outputs = agree(
                    part.outputs, [Column(PREDICTION, "double", width=width if width > 1 else None)]
                )
            elif not entry.flat and type(model) not in self._probed:
                self._probed.add(type(model))
                part.outputs = agree(part.outputs, self._probe(key, model, bool(entry.classes)))
        except Exception as error:
            cause = str(error) if isinstance(error, GroupsError) else f"{type(error).__name__}: {error}"
            raise InputError(f"{subject} cannot be packed. {cause}") from error
        return entry

    def _learn_nulls(self, model: Any) -> None:
        """A fitted encoder shows how nulls were spelt in its training rows. None is rarer than NaN, and wins."""
        found = frameworks.of(model).null_spellings(model)
        if any(
            c.name in found and c.null in (None, UNSEEN, "nan") and c.null != found[c.name]
            for c in self.spec.features
        ):
            features = [
                replace(c, null=found[c.name])
                if c.name in found and c.null in (None, UNSEEN, "nan") and c.type in ("any", "string")
                else c
                for c in self.spec.features
            ]
            self.spec = replace(self.spec, features=features)

    def _verify(self, model: Any, entry: entries.Entry) -> None:
        """Hold the 1st, 2nd, 4th... compiled model of each kind to its own ``predict``."""
        kind = type(frameworks.of(model).last_step(model))
        self._compiled[kind] += 1
        if self._compiled[kind].bit_count() == 1 and entry.flat and not frameworks.of(model).self_scoring:
            rows = None if self._example is None else self._restored(self._example, self.spec.features)
            if reason := disagreement(model, entry, self.spec.program_inputs, rows):
                if self.spec.scoring_only:
                    raise entries.must_compile(reason)
                self._mismatched = True

    @staticmethod
    def _restored(rows: pd.DataFrame, columns: list[Column]) -> pd.DataFrame:
        locate(names(columns), list(rows.columns))
        return Values.restore(columns_of(rows), columns).frame(names(parts_of(columns)), slice(None))

    def _check(self, model: Any) -> None:
        if self.spec.has_predict:
            return
        framework, features = frameworks.of(model), names(self.spec.model_features)
        if not framework.self_scoring and not hasattr(model, self._part.method):
            raise InputError(
                f"{type(model).__name__} has no method {self._part.method!r}. Pass method= or predict=."
            )
        framework.check_fitted(model)
        own = framework.features(model)
        if own is not None and not set(own) <= set(framework.spellings(model, features)):
            raise InputError(
                f"It was fitted on {own}, but the features are {features}. Name them all in features."
            )
        if own is None and getattr(model, "n_features_in_", len(features)) != len(features):
            raise InputError(
                f"It was fitted on {model.n_features_in_} features, but they are {features}. Name them all."
            )

    def _probe(self, key: Any, model: Any, classifies: bool) -> list[Column]:
        """What the model gives for the input example or, without one, for made-up rows. Notes if rows interact."""
        spec, framework = replace(self.spec, keys=[Column(name) for name in self._keys]), frameworks.of(model)
        predictor, cause = Predictor.of(model, self._settings), ""
        predict = partial(predictor, method="predict" if classifies else self._part.method)
        keys = dict(zip(self._keys, key if isinstance(key, tuple) else (key,), strict=True))
        examples = (
            framework.examples(model, names(spec.shown), self._settings)
            if self._example is None
            else [self._example]
        )
        for rows in examples:
            try:
                sample = self._restored(rows.assign(**keys), spec.shown)
                answers = predict(sample.copy())
                if predictor.may_depend_on_other_rows:
                    self._note_dependence(predict, sample, keys, predictor.takes_columns)
                return [] if classifies else describe_outputs(answers)
            except UnusableModelError:
                raise
            except Exception as error:
                cause = cause or f"{type(error).__name__}: {error}"
        if classifies:
            return []
        if self._example is not None:
            raise InputError(f"It fails on input_example: {cause}")
        if framework.default_method != "predict" or self._part.method == PROBA:
            raise InputError(
                f"What it returns is unknown ({cause}). Pass input_example: a few rows in pandas."
            )
        return [Column(PREDICTION, "double")]  # scoring says so if the model gives anything else

    def _note_dependence(
        self, predict: Any, sample: pd.DataFrame, keys: Mapping[str, Any], is_network: bool
    ) -> None:
        """An example is short and may be constant, so the model is also tried on many rows of varied floats."""
        random, count = np.random.default_rng(0), NETWORK_ROWS if is_network else MADE_UP_ROWS
        varied = sample.take(random.integers(0, len(sample), count)).reset_index(drop=True)
        for name, dtype in varied.dtypes.items():
            if dtype.kind == "f" and name not in keys:
                varied[name] = (varied[name] + random.uniform(0, 1, count)).astype(dtype)
        for rows in (sample[:count], varied):
            rows = (
                rows.sort_values(self._order_by, ignore_index=True)
                if set(self._order_by) <= set(rows)
                else rows
            )
            try:
                answers = predict(rows.copy())
            except Exception:  # it takes only real rows
                continue
            found = dependence_of(predict, rows, answers, bool(self._order_by))
            self._part.dependence = max(self._part.dependence, found)
