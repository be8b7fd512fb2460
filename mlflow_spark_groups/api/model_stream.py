"""Models that are already fitted, one by one, into a pack."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.api import model_inputs, source_pack
from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import Column, names
from mlflow_spark_groups.columns.names import as_names
from mlflow_spark_groups.errors import GroupsError, InputError
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.builder import PackBuilder
from mlflow_spark_groups.pack.code import pickling
from mlflow_spark_groups.pack.manifest import WIDENED, Spec
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.shards import BLOCK
from mlflow_spark_groups.pack.traits import PREDICTION, PROBA, Traits
from mlflow_spark_groups.scoring.calling import Calling
from mlflow_spark_groups.storage.store import Store
from mlflow_spark_groups.training.encoder import Encoder, FailedCheck, UntriedModelError
from mlflow_spark_groups.training.fingerprints import digest
from mlflow_spark_groups.training.learners.protocol import NOTES, Fit, Fitted

Key = tuple[object, ...]
Item = tuple[
    Key, object, list[str]
]  # a key, its model, and the integer columns that it was fitted on as floats


def pack_models(store: Store, calling: Calling, arguments: Mapping[str, Any]) -> tuple[Pack, pa.Table]:
    models, given = arguments["models"], arguments["input_example"]
    example = given if isinstance(given, pd.DataFrame) else None
    group_by = as_names("group_by", arguments["group_by"] or getattr(models, "group_by", None))
    items = _items(models, group_by)
    if (first := next(items, None)) is None:
        raise InputError("There are no models to pack. Check what made the mapping or the stream.")
    order_by = list(map(Column, as_names("order_by", arguments["order_by"])))
    spec = Spec(keys=list(map(Column, group_by)), features=[], order_by=order_by, **calling.spec_fields)
    source = source_pack.source_of(first[1])
    spec = model_inputs.first_spec(first[1], spec, arguments["features"], example, source and source[0])
    builder, spec, keys, reasons = _add_all(chain([first], items), store, spec, calling, example)

    values = [
        keyed.to_arrow(list(column), name)
        for column, name in zip(zip(*keys, strict=True), group_by, strict=True)
    ]
    dtypes = {} if example is None else dict(example.dtypes)
    columns = [
        keyed.key_column(name, v.type, dtypes.get(name)) for name, v in zip(group_by, values, strict=True)
    ]
    facts = {"entry": np.arange(len(keys)), "status": "ok", "origin": "packed", "not_compiled": reasons}
    builder.add_records(
        groups_table.records(columns, list(map(keyed.canonical, values, columns)), len(keys), **facts)
    )
    spec = replace(
        spec, keys=columns, functions_digest=digest(calling.functions) if calling.functions else None
    )
    about = {"models": type(first[1]).__name__, "features": ", ".join(names(spec.features))[:1000]}
    return builder.close().commit(store, spec, calling.functions, about)


def _items(models: Any, group_by: list[str]) -> Iterator[Item]:
    is_model = hasattr(models, "predict") or hasattr(models, "transform") or callable(models)
    if is_model or not isinstance(models, Iterable):
        if group_by:
            raise InputError(f"group_by is {group_by}, but this is one model. Pass a dict from key to model.")
        models = {(): models}
    elif not group_by and getattr(models, "group_by", None) != []:
        raise InputError("Several models need group_by: the names of the columns that their keys stand for.")
    for pair in models.items() if isinstance(models, Mapping) else models:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"models holds a {type(pair).__name__}. Give (key, model) pairs, or a dict.")
        key, source = pair[0] if isinstance(pair[0], tuple) else (pair[0],), source_pack.source_of(pair[1])
        if len(key) != len(group_by):
            raise InputError(
                f"The key {pair[0]!r} does not fit group_by={group_by}. Give one value per column."
            )
        yield key, pair[1], source[0].widened(source[1]) if source else []


def _add_all(
    items: Iterable[Item],
    store: Store,
    spec: Spec,
    calling: Calling,
    example: pd.DataFrame | None,
    may_compile: bool = True,
) -> tuple[PackBuilder, Spec, list[Key], list[str | None]]:
    """Gives an open builder with the entries, the spec that they call for, their keys, and why any did not compile."""
    builder, encoder = PackBuilder(store.put, spec.scoring_only), Encoder(spec, calling, may_compile)
    keys, reasons, waiting, size, followed = list[Key](), [], list[Fit](), 0, None

    def write() -> None:
        builder.add_entries(Fitted.of(waiting).table.drop_columns(list(NOTES)))
        waiting.clear()

    for key, model, widened in items:
        try:
            if (source := source_pack.source_of(model)) and source[0] is not followed:
                spec = encoder.spec = model_inputs.following(followed := source[0], spec, calling)
            if not spec.has_predict:
                model = frameworks.of(model).for_example(model, example)
                spec = encoder.spec = model_inputs.accepting(model, spec)
            entry = encoder.encode(model)
            _learn(encoder, model, entry, dict(zip(names(spec.keys), key, strict=True)), example)
        except FailedCheck:
            write()
            builder.close()  # a stream cannot be replayed, so the earlier models are read back
            again = chain(_read_back(builder, store, encoder, keys), [(key, model, widened)], items)
            return _add_all(
                [(key, model, widened)] if spec.scoring_only else again, store, spec, calling, example, False
            )
        except Exception as error:
            subject = f"The model of key {key[0] if len(key) == 1 else key!r}" if key else "The model"
            cause = str(error) if isinstance(error, GroupsError) else f"{type(error).__name__}: {error}"
            raise InputError(f"{subject} cannot be packed. {cause}") from error
        keys.append(key)
        reasons.append(entry.not_compiled)
        waiting.append(Fit(entry, widened=widened))
        if (size := size + entry.nbytes) >= BLOCK:
            write()
            size = 0
    write()
    builder.traits, builder.needs = encoder.traits, encoder.needs
    return builder, spec, keys, reasons


def _learn(
    encoder: Encoder,
    model: object,
    entry: entries.Entry,
    key: dict[str, object],
    example: pd.DataFrame | None,
) -> None:
    spec, is_guessed = encoder.spec, example is None
    try:
        encoder.learn(
            model,
            entry,
            list
            if entry.tells_outputs and is_guessed
            else partial(model_inputs.samples, model, key, spec, example),
        )
    except UntriedModelError as error:
        if not is_guessed:
            raise InputError(f"It fails on input_example: {error}") from error
        if (
            not entry.classes
            and not spec.has_predict
            and (encoder.calling.usual_method(model) != "predict" or spec.method == PROBA)
        ):
            raise InputError(
                f"What it returns is unknown ({error}). Pass input_example: a few rows in pandas."
            ) from error
        outputs = (
            () if entry.classes else (Column(PREDICTION, "double"),)
        )  # scoring says so if it gives anything else
        encoder.traits |= Traits(outputs, frozenset(entry.classes), encoder.method(model))


def _read_back(builder: PackBuilder, store: Store, encoder: Encoder, keys: list[Key]) -> Iterator[Item]:
    files = (pq.ParquetFile(io.BytesIO(store.get(shard.name))) for shard in builder.shards)
    blocks = (file.read_row_group(i) for file in files for i in range(file.num_row_groups))
    rows = ((block, row) for block in blocks for row in range(len(block)))
    for key, (block, row) in zip(keys, rows, strict=True):
        with pickling.decoding(encoder.needs):
            model = entries.decode(entries.from_table(block, row))
        yield key, model, json.loads(block[WIDENED][row].as_py() or "[]")
