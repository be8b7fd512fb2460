"""Pickles that load in another process, and MLflow's switches that forbid loading them."""

from __future__ import annotations

import importlib
import io
import os
import pkgutil
import sys
import uuid
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

from mlflow_spark_groups.errors import ScoringError
from mlflow_spark_groups.pack.code import archives, definitions, restoring
from mlflow_spark_groups.pack.code.definitions import CodePickler
from mlflow_spark_groups.pack.manifest import digest

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_SWITCHES = ("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "MLFLOW_ALLOW_PICKLE_DESERIALIZATION")
_UNKNOWN_KEY = uuid.uuid4().hex  # stands for a definition's key until the whole model has been walked


def forbidding_switch() -> str | None:
    return next(
        (name for name in _SWITCHES if os.environ.get(name, "true").lower() not in ("true", "1")), None
    )


def require_unpickling_allowed() -> None:
    scope = restoring.current_scope()
    if not (scope and scope.is_trusted) and (switch := forbidding_switch()):
        raise ScoringError(
            f"This needs a pickle to be loaded, which runs code, and {switch} is {os.environ[switch]!r}. "
            "Set it to 'true' if you trust the model. The groups table and compiled scoring need no pickle."
        )


@dataclass(frozen=True)
class Definition:
    """The classes and functions that a model refers to, pickled together. Equal code has an equal key."""

    key: str
    data: bytes = field(compare=False, repr=False)


# What pickles need in order to load: the names of modules, and the user's code. Pickling adds to it.
Needs = set[str | Definition]


class Pickler(CodePickler):
    """Pickles a model's data. Its code is collected in ``shared``, to be stored once for all groups."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.shared: list[Any] = []

    def reduce_code(self, obj: Any) -> Any:
        if _holds_data(obj, set()):
            return super().reduce_code(obj)
        self.shared.append(obj)
        return restoring.definition, (_UNKNOWN_KEY, len(self.shared) - 1)


def _holds_data(obj: object, visited: set[int]) -> bool:
    """Whether this is data, or local code that captured data. Either may differ between groups."""
    if (
        isinstance(obj, ModuleType | CodeType | definitions.Namespace | definitions.Globals)
        or id(obj) in visited
    ):
        return False
    visited.add(id(obj))
    if not isinstance(obj, type | FunctionType):
        return obj is not None and not hasattr(obj, "cache_parameters")
    if "<" not in obj.__qualname__:  # neither a lambda nor local
        return False
    if isinstance(obj, type):
        values = [
            value
            for name, value in vars(obj).items()
            if isinstance(value, FunctionType) or not (name.startswith("_") or hasattr(value, "__get__"))
        ]
        modules = {id(v.__globals__): v.__globals__ for v in values if isinstance(v, FunctionType)}
        if any(obj is value for variables in modules.values() for value in list(variables.values())):
            return False  # it is also a global, so shared code must get the same class
        values += obj.__bases__
    else:
        values = [value for cell in obj.__closure__ or () for value in definitions.contents(cell)]
        values += [*(obj.__defaults__ or ()), *(obj.__kwdefaults__ or {}).values()]
    return any(_holds_data(value, visited) for value in values)


def dumps(
    obj: object,
    seen: set[Any],
    buffer_callback: definitions.BufferCallback | None = None,
    kind: type[Pickler] = Pickler,
) -> bytes:
    """Adds what the pickle needs to ``seen``: the names of modules, and a :class:`Definition`."""
    pickler = kind(seen, buffer_callback=buffer_callback)
    data = pickler.dumps(obj)
    if not pickler.shared:
        return data
    # The code is pickled again for each model, since a fit may change a global that the code reads.
    shared = CodePickler(seen).dumps(pickler.shared)
    seen.add(Definition(key := digest(shared), shared))
    return data.replace(_UNKNOWN_KEY.encode(), key.encode(), 1)


class _PlainPickler(CodePickler):
    """Copies in the functions that rebuild code, so that loading does not import this package."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FunctionType) and obj.__module__ == restoring.__name__:
            return self._dynamic_function_reduce(obj)
        return super().reducer_override(obj)

    def reduce_stored(self, module: str, name: str) -> Any:
        original = module.partition(".")[2]
        if not original:
            return type(None), ()
        return (
            (pkgutil.resolve_name, (f"{original}:{name}",))
            if name
            else (importlib.import_module, (original,))
        )


def plain_dumps(obj: object) -> bytes:
    """Bytes that ``joblib.load`` opens without this package. Modules from ``code_paths`` are only named."""
    return _PlainPickler(set()).dumps(obj)


def loads(data: bytes | memoryview, buffers: Iterable[Any] = ()) -> Any:
    require_unpickling_allowed()
    return restoring.Unpickler(io.BytesIO(data), buffers=buffers).load()


def definitions_in(seen: Iterable[str | Definition]) -> dict[str, bytes]:
    return {need.key: need.data for need in seen if isinstance(need, Definition)}


def archives_in(seen: Iterable[str | Definition]) -> dict[str, bytes]:
    """The zips of ``code_paths`` that these pickles refer to, by their names in a pack."""
    return {archives.file_name(name): zipped for name, zipped in archives.mounted.items() if name in seen}


def decoding(seen: set[Any]) -> AbstractContextManager[restoring.Classes]:
    """Lets :func:`loads` open what this process has just pickled with ``seen``, before any pack holds it.

    MLflow's switches guard against other people's pickles, so they do not apply inside this block.
    """
    return restoring.Scope(definitions_in(seen), archives_in(seen).get, is_trusted=True).entered()
