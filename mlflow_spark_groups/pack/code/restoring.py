"""What a pack's pickles call to rebuild the user's code. Stored packs name this module and its functions."""

from __future__ import annotations

import builtins
import functools
import importlib
import io
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from mlflow_spark_groups.pack.code import archives
from mlflow_spark_groups.pack.manifest import USER_CODE

ARCHIVE = "__archive__"  # the global that holds the mounted zip in which a function's imports look first
Classes = dict[str, type]  # by module and name
_loading: ContextVar[tuple[Scope, Classes]] = ContextVar("loading")


class Scope:
    """One pack's copy of the user's code, or one Spark task's. Classes in ``known`` are not made again.

    ``is_trusted`` says that this process made the pickles itself, so loading them runs nobody else's code.
    """

    def __init__(
        self,
        definitions: Mapping[str, bytes],
        read: Callable[[str], bytes | None],
        known: Classes | None = None,
        is_trusted: bool = False,
    ) -> None:
        self.is_trusted = is_trusted
        self.definitions, self.read, self.known = definitions, read, known or {}
        self.loaded: dict[str, tuple[list[Any], Classes]] = {}
        self.lock = threading.RLock()

    @functools.cached_property
    def named_code(self) -> ModuleType | None:
        """The zip for modules that pickles name plainly, as those of format 1 do."""
        zipped = self.read(USER_CODE)
        return archives.mount(zipped) if zipped else None

    @contextmanager
    def entered(self) -> Iterator[Classes]:
        """Load pickles in this scope. Gives the user's classes that they turn out to hold."""
        classes: Classes = {}
        token = _loading.set((self, classes))
        try:
            yield classes
        finally:
            _loading.reset(token)


def current_scope() -> Scope | None:
    return _loading.get((None, None))[0]


def definition(key: str, position: int) -> Any:
    scope, classes = _loading.get()
    with scope.lock:
        if key not in scope.loaded:
            with scope.entered() as made:
                scope.loaded[key] = Unpickler(io.BytesIO(scope.definitions[key])).load(), made
    objects, made = scope.loaded[key]
    classes.update(made)
    return objects[position]


def stored(module: str, name: str) -> Any:
    """A module from ``code_paths``, or something in it."""
    package = module.partition(".")[0]
    if package not in sys.modules or package not in archives.mounted:
        archives.mount(
            archives.mounted.get(package) or _loading.get()[0].read(archives.file_name(package)) or b""
        )
    return functools.reduce(getattr, name.split(".") if name else (), importlib.import_module(module))


def namespace(name: str) -> ModuleType:
    """An empty module for stored functions' globals. It stays out of ``sys.modules``, so it shadows nothing."""
    module = ModuleType(name)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
    return module


def import_key(name: str, fromlist: Sequence[str] | None, level: int) -> str:
    """The global under which the module for an import statement is stored."""
    return f"<{'from' if fromlist else 'import'} {'.' * level}{name}>"


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    known = globals or {}
    if module := known.get(import_key(name, fromlist, level)):
        return module
    importer = known[ARCHIVE].__importer__ if known.get(ARCHIVE) else builtins.__import__
    return importer(name, globals, locals, fromlist, level)


def function(body: CodeType, module: ModuleType, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(body, vars(module), closure=closure)


def cached(wrapped: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(wrapped)


def set_attributes(target: Any, state: tuple[dict[str, Any], Any]) -> None:
    """The second item of ``state`` is unused here: unpickling it has already set the function's globals."""
    for name, value in state[0].items():
        setattr(target, name, value)


def set_globals(_: Any, assignments: list[tuple[ModuleType, str, Any]]) -> None:
    for module, name, value in assignments:
        vars(module)[name] = value


class Unpickler(pickle.Unpickler):
    """Loads code into the current scope: what cloudpickle rebuilds, and the modules that format 1 names."""

    def find_class(self, module: str, name: str) -> Any:
        scope = current_scope()
        package = scope and scope.named_code
        if package and module.partition(".")[0] in package.__names__:
            return stored(f"{package.__name__}.{module}", name)
        found = super().find_class(module, name)
        if scope and module.startswith("cloudpickle"):
            if name in ("_make_skeleton_class", "_make_skeleton_enum"):
                return functools.partial(_make_class, found)
            if name == "_class_setstate":
                return lambda kind, state: kind if kind in scope.known.values() else found(kind, state)
            if package and name == "subimport":
                return functools.partial(package.__importer__, fromlist=("__name__",))
            if package and name in ("_make_function", "_function_setstate"):
                # Both copy cloudpickle's builtins into the function. Ours make its imports find the zip.
                redirected = vars(builtins) | {"__import__": package.__importer__}
                return FunctionType(found.__code__, found.__globals__ | {"__builtins__": redirected})
        return found


def _make_class(make: Callable[..., type], *arguments: Any) -> type:
    *described, _, extra = arguments  # with the tracking id, cloudpickle would overwrite the caller's class
    (scope, classes), made = _loading.get(), make(*described, None, extra)
    if (name := f"{made.__module__}.{made.__name__}") in classes:
        return made
    return classes.setdefault(name, scope.known.get(name, made))
