"""Pickles that load in another process, and MLflow's switches that forbid loading them."""

from __future__ import annotations

import io
import os
import pickle
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from mlflow_spark_groups.bootstrap import PACKAGE
from mlflow_spark_groups.errors import ScoringError

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
BYTECODE = "<bytecode>"  # among the modules seen: the pickle holds code, which only this Python can run
_SWITCHES = ("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "MLFLOW_ALLOW_PICKLE_DESERIALIZATION")
_ALWAYS_PRESENT = {PACKAGE, "pyspark", "py4j", "__main__", "__mp_main__"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_registry_lock = threading.Lock()
_registrations: dict[str, int] = {}


def forbidding_switch() -> str | None:
    return next(
        (name for name in _SWITCHES if os.environ.get(name, "true").lower() not in ("true", "1")), None
    )


def require_unpickling_allowed() -> None:
    if switch := forbidding_switch():
        raise ScoringError(
            f"This needs a pickle to be loaded, which runs code, and {switch} is {os.environ[switch]!r}. "
            "Set it to 'true' if you trust the model. The groups table and compiled scoring need no pickle."
        )


class Pickler(cloudpickle.Pickler):
    seen: set[str]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType):
            self.seen.add(obj.__module__ or "builtins")
            return super().reducer_override(obj)
        if isinstance(obj, ModuleType | CodeType):
            self.seen.add(getattr(obj, "__name__", BYTECODE))
        return NotImplemented


def dumps(
    obj: Any,
    seen: set[str] | None = None,
    buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None,
    kind: type[Pickler] = Pickler,
) -> bytes:
    """Bytes that ``pickle`` and ``joblib.load`` open. Adds the modules that they name to ``seen``."""
    file = io.BytesIO()
    pickler = kind(file, protocol=5, buffer_callback=buffer_callback)
    pickler.seen = set() if seen is None else seen
    pickler.dump(obj)
    return file.getvalue()


def loads(data: bytes | memoryview, buffers: Iterable[Any] = ()) -> Any:
    require_unpickling_allowed()
    return pickle.loads(data, buffers=buffers)


def _file(module: Any) -> str:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return file if isinstance(file, str) else ""


def is_installed(module: ModuleType) -> bool:
    file = _file(module)
    return (
        not file or "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD_LIBRARY)
    )


def _local_modules(code_paths: Iterable[str | os.PathLike[str]]) -> list[ModuleType]:
    """Imported pure-Python packages that are not installed, and that ``code_paths`` does not bring."""
    brought = [Path(path).resolve() for path in code_paths]
    local, by_name = set(), set(_ALWAYS_PRESENT)
    for name, module in list(sys.modules.items()):
        top, file = name.partition(".")[0], _file(module)
        if not file or top in by_name:
            continue
        if (
            is_installed(module)
            or file.endswith(tuple(EXTENSION_SUFFIXES))
            or any(map(Path(file).resolve().is_relative_to, brought))
        ):
            by_name.add(top)
        else:
            local.add(top)
    return [
        sys.modules[top] for top in local - by_name if getattr(sys.modules.get(top), "__name__", None) == top
    ]


@contextmanager
def local_code_by_value(code_paths: Iterable[str | os.PathLike[str]] | None = None) -> Iterator[None]:
    """Pickle the user's own modules as cloudpickle does a notebook: with their code inside."""
    with _registry_lock:
        users_own = cloudpickle.list_registry_pickle_by_value() - _registrations.keys()
        modules = [module for module in _local_modules(code_paths or ()) if module.__name__ not in users_own]
        for module in modules:
            _registrations[module.__name__] = _registrations.get(module.__name__, 0) + 1
            cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        with _registry_lock:
            for module in modules:
                _registrations[module.__name__] -= 1
                if not _registrations[module.__name__]:
                    del _registrations[module.__name__]
                    cloudpickle.unregister_pickle_by_value(module)
