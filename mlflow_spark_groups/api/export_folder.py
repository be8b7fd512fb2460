"""An exported folder: a safely named file per key, and an index of each file's typed key."""

import io
import os
import re
from collections import Counter
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mlflow_spark_groups.api.model import GroupedModel, pack_of
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.storage.store import Store

INDEX = "_keys.parquet"
LONGEST_NAME = 120
Key = tuple[Any, ...]


def refuse_blends(model: GroupedModel) -> None:
    """A file holds one model, and so would not predict what a pooled pack does."""
    if pooled := pack_of(model).manifest.counts.get("pooled"):
        raise InputError(
            f"{pooled:,} of this pack's models are blended with their parents, which exported files cannot "
            "express. Train without pool, or take a group's own model with pack[key]."
        )


def new_folder(uri: str | os.PathLike[str]) -> Store:
    store = Store(uri)
    if present := store.list():
        raise InputError(f"{store} is not empty: it holds {min(present)!r}. Export to a new or empty folder.")
    return store


def file_names(keys: list[Key], ending: str) -> list[str]:
    """Names that stay in their folder, and differ even where the file system ignores case."""
    texts = ["_".join(map(str, key)) if key else "model" for key in keys]
    stems = [re.sub(r"^\.|[^A-Za-z0-9_.-]", "_", text[:LONGEST_NAME]) for text in texts]
    uses = Counter(stem.lower() for stem in stems)
    return [
        f"{stem}{ending}"
        if stem and stem == text and uses[stem.lower()] == 1 and None not in key
        else f"{stem}~{number}{ending}"
        for number, (key, text, stem) in enumerate(zip(keys, texts, stems, strict=True))
    ]


def index_of(pack: GroupedModel, keys: list[Key], files: list[str]) -> bytes:
    by_column = zip(*keys, strict=True)
    columns = [pa.array(values, kind) for values, kind in zip(by_column, pack.key_types, strict=False)]
    label = "file"
    while label in pack.group_by:
        label += "_"
    table = pa.table([*columns, pa.array(files, pa.string())], [*pack.group_by[: len(columns)], label])
    pq.write_table(table, sink := io.BytesIO())
    return sink.getvalue()


def read_index(store: Store, present: list[str]) -> tuple[list[str], dict[str, Key]]:
    try:
        table = pq.ParquetFile(io.BytesIO(store.get(INDEX))).read()
    except pa.ArrowException as error:
        raise InputError(f"{INDEX} in {store} is damaged ({error}). Export the models again.") from error
    *columns, files = (column.to_pylist() for column in table.columns)
    if lost := set(files).difference(present):
        raise InputError(
            f"{store} lacks {len(lost):,} of the files that its {INDEX} lists, such as {min(lost)!r}. "
            f"Restore them, or delete {INDEX} and give a pattern."
        )
    return table.column_names[:-1], {name: tuple(key) for name, *key in zip(files, *columns, strict=True)}
