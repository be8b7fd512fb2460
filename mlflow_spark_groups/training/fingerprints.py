"""A number for a job's settings and code, by which ``base=`` knows that a group would be fitted as before."""

from __future__ import annotations

import hashlib
import pickle
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any

from mlflow_spark_groups.pack.code import archives, libraries
from mlflow_spark_groups.pack.code.definitions import CodePickler, contents, usage

_INCIDENTAL = (
    "__dict__",
    "__weakref__",
    "__module__",
    "__firstlineno__",
    "__slotnames__",
    "_abc_impl",
    "__doc__",
)


class _Describer(CodePickler):
    """Pickles code by what it does, without the ids, paths and line numbers that differ between runs."""

    def __init__(self, seen: set[str]) -> None:
        super().__init__(seen)
        self.fast = True  # equal values give equal bytes, whether or not they are one object
        self._described: dict[int, tuple[int, Any]] = {}

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, set | frozenset):  # their order differs between processes
            return sorted(_Describer(self.seen).dumps(member) for member in obj)
        if isinstance(obj, CellType):
            return contents(obj)
        # A library's compiled function is pickled by name, unseen by the other methods.
        if callable(obj) and not isinstance(obj, type | FunctionType) and hasattr(obj, "__name__"):
            self.seen.add(pickle.whichmodule(obj, obj.__name__))  # type: ignore[attr-defined]
        return None

    def reduce_code(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            signature = obj.co_argcount, obj.co_kwonlyargcount, obj.co_varnames, obj.co_freevars
            return tuple, ((obj.co_code, obj.co_exceptiontable, obj.co_consts, obj.co_names, signature),)
        if id(obj) in self._described:
            return int, (self._described[id(obj)][0],)
        self._described[id(obj)] = len(self._described), obj
        if isinstance(obj, type):
            members = [pair for pair in sorted(vars(obj).items()) if pair[0] not in _INCIDENTAL]
            return tuple, ((obj.__qualname__, obj.__bases__, members),)
        return super().reduce_code(obj)


def _imported_by_stored_modules() -> Iterator[str]:
    package = archives.given.get()
    for file in Path(package.__path__[0]).rglob("*.py") if package else ():
        with suppress(SyntaxError, ValueError):
            imports = usage(compile(file.read_bytes(), file, "exec", dont_inherit=True)).imports
            yield from (name for name, _, level in imports if not level and not archives.stored_name(name))


def digest(settings: Any) -> int:
    """64 bits that change when the settings do. In doubt they change too, which only costs a refit."""
    seen: set[str] = set()
    try:
        seen.update(_imported_by_stored_modules())
        described = _Describer(seen).dumps((settings, archives.given.get()))
    except Exception:
        described = uuid.uuid4().bytes
    # A library's new release may fit otherwise.
    versions = libraries.versions(seen)
    return int.from_bytes(hashlib.sha256(described + repr(versions).encode()).digest()[:8])
