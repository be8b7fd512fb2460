"""Move models from and to a folder that holds one joblib file per group."""

from __future__ import annotations

import io
import os
import re
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from string import Formatter
from typing import Any, TypeVar

import joblib
import pyarrow as pa
import pyarrow.parquet as pq

from mlflow_spark_groups.api.model import GroupedModel, pack_of
from mlflow_spark_groups.errors import GroupsWarning, InputError, ScoringError
from mlflow_spark_groups.frameworks import pickling
from mlflow_spark_groups.storage.store import Store

INDEX = "_keys.parquet"
FALLBACKS = "fallbacks/"
IN_FLIGHT = 8
LONGEST_NAME = 120
_EXAMPLE = "such as '{store:d}_rf.joblib'"

Key = tuple[Any, ...]
Item = TypeVar("Item")
Result = TypeVar("Result")


class JoblibFolder:
    """The (key, model) pairs of a folder. Each pass loads the files anew, a few at a time."""

    def __init__(self, store: Store, group_by: list[str], keys: dict[str, Key]) -> None:
        self.group_by = group_by
        self._store = store
        self._keys = keys

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        pickling.require_unpickling_allowed()
        files = _overlapped(self._store.get, self._keys)
        for (name, key), data in zip(self._keys.items(), files, strict=True):
            try:
                model = joblib.load(io.BytesIO(data))
            except Exception as error:  # a pickle runs code, which may raise anything
                raise ScoringError(
                    f"{name!r} in {self._store} did not load ({type(error).__name__}: {error}). Install the "
                    "libraries that wrote it or, if it is not a model, narrow the pattern."
                ) from error
            yield _as_given(key), model


def read_joblib(uri: str | os.PathLike[str], pattern: str | None = None) -> JoblibFolder:
    """Stream the models in a folder of joblib files, for ``log_model`` or ``save_model``.

    Loading a joblib file runs code: read only folders that you trust.

    Parameters
    ----------
    uri : str or path
        The folder, local or in any store that MLflow reaches.
    pattern : str, optional
        The files' names, with a field per key column: ``{name}`` is text, ``{name:d}`` an integer and
        ``{name:%Y-%m-%d}`` a date. It may span folders, as in ``"{state}/{store:d}.joblib"``. A folder
        that ``export_joblib`` wrote records its keys, and needs no pattern.

    Returns
    -------
    iterable of (key, model)
        Lazy. Its ``group_by`` names the key columns.

    Examples
    --------
    >>> sg.log_model(sg.read_joblib("gs://bucket/models", "{store:d}_rf.joblib"))  # doctest: +SKIP
    """
    pickling.require_unpickling_allowed()
    names = None if pattern is None else _Pattern(pattern)
    store = Store(uri)
    files = sorted(store.list())
    if not files:
        raise InputError(f"{store} is empty or does not exist. Give the folder that holds the joblib files.")
    group_by, recorded = _read_index(store, files) if INDEX in files else ([], {})
    if names is None:
        if not recorded:
            raise InputError(
                f"{store} does not record its keys. Give a pattern, {_EXAMPLE}, for names like {files[0]!r}."
            )
        if any(name.startswith(FALLBACKS) for name in files):
            message = f"Left out the models in {FALLBACKS}: only train makes a pack with fallbacks."
            warnings.warn(message, GroupsWarning, stacklevel=2)
        return JoblibFolder(store, group_by, recorded)

    keys = {name: key for name in recorded or files if (key := names.key(name)) is not None}
    if not keys:
        raise InputError(
            f"No file in {store} matches {pattern!r}. Change the pattern to fit names like {files[0]!r}."
        )
    if len(group_by) == len(names.fields):  # an exported name only hints at an awkward key
        keys = {name: recorded.get(name, key) for name, key in keys.items()}
    _refuse_repeats(keys)
    endings = tuple({os.path.splitext(name)[1] for name in keys} - {""})
    if others := [name for name in files if name not in keys and name.endswith(endings)]:
        message = f"Left out {len(others):,} file(s) that do not match {pattern!r}, such as {others[0]!r}."
        warnings.warn(message, GroupsWarning, stacklevel=2)
    return JoblibFolder(store, names.fields, keys)


def export_joblib(
    model: GroupedModel | str | os.PathLike[str], uri: str | os.PathLike[str]
) -> dict[Any, str]:
    """Write each group's model to a file that plain ``joblib.load`` opens.

    A file is named after its key, as ``7.joblib`` or ``NY_7.joblib``. Where that would be unsafe or not
    unique, the name is simplified and numbered, as ``a_b~3.joblib``. ``_keys.parquet``, written last, has
    the typed key of every file. Fallback models go to ``fallbacks/<level>/``, laid out the same way.

    Parameters
    ----------
    model : GroupedModel, str or path
        A pack, or its URI.
    uri : str or path
        A new or empty folder, local or in any store that MLflow reaches.

    Returns
    -------
    dict
        The name of each key's file.
    """
    pack = GroupedModel(pack_of(model))
    store = Store(uri)
    if present := store.list():
        raise InputError(f"{store} is not empty: it holds {min(present)!r}. Export to a new or empty folder.")
    keys = [(key,) if len(pack.group_by) == 1 else key for key in pack]
    prefixes = pack.fallbacks.query("status == 'ok'")["prefix"].tolist()
    written: list[str] = []

    def write(folder: str, keys: list[Key], load: Callable[[Key], Any]) -> list[str]:
        files = file_names(keys)
        paths = [folder + name for name in files]
        written.extend([*paths, folder + INDEX])
        pickles = zip(paths, map(pickling.dumps, map(load, keys)), strict=True)
        deque(_overlapped(lambda file: store.put(*file), pickles), maxlen=0)
        store.put(folder + INDEX, index_of(pack, keys, files))
        return files

    try:
        for level in sorted(set(map(len, prefixes))):
            own = [prefix for prefix in prefixes if len(prefix) == level]
            write(f"{FALLBACKS}{level}/", own, lambda prefix: pack.fallback(*prefix))
        return dict(zip(map(_as_given, keys), write("", keys, pack.__getitem__), strict=True))
    except BaseException:
        store.delete(store.list().keys() & written)
        raise


class _Pattern:
    """Reads a key from a file's name."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        try:
            parts = list(Formatter().parse(pattern))
        except ValueError as error:
            raise InputError(
                f"Cannot read the pattern {pattern!r}: {error}. Write one {_EXAMPLE}."
            ) from error
        self.specs = {name: spec or "" for _, name, spec, _ in parts if name is not None}
        self.fields = list(self.specs)
        if not self.fields or "" in self.specs:
            raise InputError(f"The pattern {pattern!r} needs a named field per key column, {_EXAMPLE}.")
        longest, shortest = "", ""
        for literal, name, spec, _ in parts:
            longest += re.escape(literal) + self._field(name, spec or "", longest, "[^/]+")
            shortest += re.escape(literal) + self._field(name, spec or "", shortest, "[^/]+?")
        self._longest, self._shortest = re.compile(longest), re.compile(shortest)

    def _field(self, name: str | None, spec: str, before: str, text: str) -> str:
        if name is None:
            return ""
        group = f"f{self.fields.index(name)}"
        if f"(?P<{group}>" in before:
            return f"(?P={group})"
        if re.fullmatch(r"0?\d*d", spec):
            return f"(?P<{group}>-?[0-9]+)"
        if "%" in spec and not re.search("%[^YmdHMS]", spec):
            digits = re.sub("%.", "[0-9]{2}", re.escape(spec).replace("%Y", "[0-9]{4}"))
            return f"(?P<{group}>{digits})"
        if spec in ("", "s"):
            return f"(?P<{group}>{text})"
        raise InputError(
            f"The field {name!r} of {self.pattern!r} has the unknown type {spec!r}. Leave the type out for "
            "text, or use d for an integer, or %Y, %m, %d, %H, %M and %S for a date or time."
        )

    def key(self, name: str) -> Key | None:
        one, other = self._longest.fullmatch(name), self._shortest.fullmatch(name)
        if not one or not other:
            return None
        if one.groups() != other.groups():
            raise InputError(
                f"{self.pattern!r} can read {name!r} as {one.groups()} or as {other.groups()}. "
                "Type the numeric fields, as {store:d}, or rename the file."
            )
        try:
            return tuple(map(_typed, one.groups(), self.specs.values()))
        except ValueError as error:
            raise InputError(f"{name!r} does not fit {self.pattern!r}: {error}. Rename the file.") from error


def _typed(text: str, spec: str) -> Any:
    if "%" in spec:
        time = datetime.strptime(text, spec)
        return time if "%H" in spec else time.date()
    return int(text) if spec.endswith("d") else text


def _as_given(key: Key) -> Any:
    return key[0] if len(key) == 1 else key


def _refuse_repeats(keys: dict[str, Key]) -> None:
    names: dict[Key, str] = {}
    for name, key in keys.items():
        if names.setdefault(key, name) != name:
            raise InputError(
                f"{names[key]!r} and {name!r} both have the key {_as_given(key)!r}. "
                "Remove one, or leave the field's type out to read it as text."
            )


def file_names(keys: list[Key]) -> list[str]:
    """Names that stay in their folder, and differ even where the file system ignores case."""
    texts = ["_".join(map(str, key)) if key else "model" for key in keys]
    stems = [re.sub(r"^\.|[^A-Za-z0-9_.-]", "_", text[:LONGEST_NAME]) for text in texts]
    uses = Counter(stem.lower() for stem in stems)
    return [
        f"{stem}.joblib"
        if stem and stem == text and uses[stem.lower()] == 1 and None not in key
        else f"{stem}~{number}.joblib"
        for number, (key, text, stem) in enumerate(zip(keys, texts, stems, strict=True))
    ]


def index_of(pack: GroupedModel, keys: list[Key], files: list[str]) -> bytes:
    columns = [
        pa.array(own, kind) for own, kind in zip(zip(*keys, strict=True), pack.key_types, strict=False)
    ]
    label = "file"
    while label in pack.group_by:
        label += "_"
    sink = io.BytesIO()
    pq.write_table(
        pa.table([*columns, pa.array(files, pa.string())], names=[*pack.group_by[: len(columns)], label]),
        sink,
    )
    return sink.getvalue()


def _read_index(store: Store, present: list[str]) -> tuple[list[str], dict[str, Key]]:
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


def _overlapped(call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """``map`` with a few calls under way at once. ``Executor.map`` would hold every model in memory."""
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        waiting: deque[Future[Result]] = deque()
        for item in items:
            waiting.append(pool.submit(call, item))
            if len(waiting) == IN_FLIGHT:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
