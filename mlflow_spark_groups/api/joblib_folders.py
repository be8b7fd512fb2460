"""Move models from and to a folder that holds one joblib file per group."""

from __future__ import annotations

import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import joblib

from mlflow_spark_groups.api.export_folder import (
    INDEX,
    Key,
    file_names,
    index_of,
    new_folder,
    read_index,
    refuse_blends,
)
from mlflow_spark_groups.api.filename_patterns import EXAMPLE, Pattern
from mlflow_spark_groups.api.model import GroupedModel, pack_of
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.errors import InputError, ScoringError, warn
from mlflow_spark_groups.pack.code import pickling
from mlflow_spark_groups.pack.manifest import FUNCTIONS
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.storage.store import Store

FALLBACKS = "fallbacks/"
IN_FLIGHT = 8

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
    matcher = None if pattern is None else Pattern(pattern)
    store = Store(uri)
    files = sorted(store.list())
    if not files:
        raise InputError(f"{store} is empty or does not exist. Give the folder that holds the joblib files.")
    group_by, recorded = read_index(store, files) if INDEX in files else ([], {})
    if matcher is None:
        if not recorded:
            raise InputError(
                f"{store} does not record its keys. Give a pattern, {EXAMPLE}, for names like {files[0]!r}."
            )
        if any(name.startswith(FALLBACKS) for name in files):
            warn(f"Left out the models in {FALLBACKS}: only train makes a pack with fallbacks.")
        return JoblibFolder(store, group_by, recorded)

    keys = {name: key for name in recorded or files if (key := matcher.key(name)) is not None}
    if not keys:
        raise InputError(
            f"No file in {store} matches {pattern!r}. Change the pattern to fit names like {files[0]!r}."
        )
    if len(group_by) == len(matcher.fields):  # an exported name only hints at an awkward key
        keys = {name: recorded.get(name, key) for name, key in keys.items()}
    _refuse_repeats(keys)
    endings = tuple({os.path.splitext(name)[1] for name in keys} - {""})
    if others := [name for name in files if name not in keys and name.endswith(endings)]:
        warn(f"Left out {len(others):,} file(s) that do not match {pattern!r}, such as {others[0]!r}.")
    return JoblibFolder(store, matcher.fields, keys)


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
    refuse_blends(pack)
    store = new_folder(uri)
    if lost := _not_exported(pack_of(pack)):
        warn(f"The files hold only the models, without {'; '.join(lost)}. Supply that wherever you use them.")
    keys = [(key,) if len(pack.group_by) == 1 else key for key in pack]
    prefixes = pack.fallbacks.query("status == 'ok'")["prefix"].tolist()
    written: list[str] = []

    def write(folder: str, keys: list[Key], load: Callable[[Key], Any]) -> list[str]:
        files = file_names(keys, ".joblib")
        paths = [folder + name for name in files]
        written.extend([*paths, folder + INDEX])
        pickles = zip(paths, map(pickling.plain_dumps, map(load, keys)), strict=True)
        deque(_overlapped(lambda file: store.put(*file), pickles), maxlen=0)
        store.put(folder + INDEX, index_of(pack, keys, files))
        return files

    try:
        for level in sorted(set(map(len, prefixes))):
            at_level = [prefix for prefix in prefixes if len(prefix) == level]
            write(f"{FALLBACKS}{level}/", at_level, lambda prefix: pack.fallback(*prefix))
        return dict(zip(map(_as_given, keys), write("", keys, pack.__getitem__), strict=True))
    except BaseException:
        store.discard(written)
        raise


def _not_exported(pack: Pack) -> list[str]:
    spec, files = pack.spec, [file.name for file in pack.manifest.files]
    typed = [column.name for column in spec.features if column.categories or column.spread or column.zone]
    needed = {
        "the predict, preprocess and postprocess functions, which are not exported": FUNCTIONS in files,
        "the modules of code_paths, which they import by name": any(name.endswith(".zip") for name in files),
        f"the order of rows, {names(spec.order_by)}": spec.order_by,
        f"the categories, zones or array columns of {typed}": typed,
    }
    return [what for what, is_needed in needed.items() if is_needed]


def _as_given(key: Key) -> Any:
    return key[0] if len(key) == 1 else key


def _refuse_repeats(keys: dict[str, Key]) -> None:
    files: dict[Key, str] = {}
    for name, key in keys.items():
        if files.setdefault(key, name) != name:
            raise InputError(
                f"{files[key]!r} and {name!r} both have the key {_as_given(key)!r}. "
                "Remove one, or leave the field's type out to read it as text."
            )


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
