"""Pickling the user's classes and functions with their code, and with only the globals that this code reads."""

from __future__ import annotations

import builtins
import dis
import functools
import importlib
import io
import operator
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NewType, TypeVar, cast

import cloudpickle
from cloudpickle.cloudpickle import (
    _BUILTIN_TYPE_NAMES,
    _dynamic_class_reduce,
    _lookup_module_and_qualname,
    _make_typevar,
    _should_pickle_by_reference,
)

from mlflow_spark_groups import masking
from mlflow_spark_groups.pack.code import archives, restoring
from mlflow_spark_groups.pack.code.libraries import is_library

BYTECODE = "<bytecode>"  # added to `seen` when a pickle holds bytecode, which ties it to this Python version
BufferCallback = Callable[[pickle.PickleBuffer], object]
_CACHED: Any = type(functools.cache(len))
_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_AFTER_A_NAME = ("PRECALL", "CALL", "LOAD_CONST")
_REFLECTION = {"getattr", "hasattr", "vars", "dir", "__dict__", "attrgetter", "getmembers"}


@dataclass
class Usage:
    """The names in a function's bytecode, and in that of the functions inside it."""

    globals: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)  # names and strings that may be a module's attributes
    passed: set[str] = field(default_factory=set)  # variables used other than to read one attribute
    imports: list[tuple[str, tuple[str, ...] | None, int]] = field(
        default_factory=list
    )  # name, fromlist, level


@functools.lru_cache(4096)
def usage(body: CodeType) -> Usage:
    found, bodies = Usage(), [body]
    for inner in bodies:
        bodies += [constant for constant in inner.co_consts if isinstance(constant, CodeType)]
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for i, step in enumerate(steps[:-1]):
            if step.opname == "IMPORT_NAME":
                found.imports.append((step.argval, steps[i - 1].argval, steps[i - 2].argval))
            elif step.opname.endswith("_GLOBAL") or step.opname == "LOAD_NAME":
                found.globals.add(step.argval)
            elif "FAST" not in step.opname and "DEREF" not in step.opname:
                found.words.update(_texts(step.argval))
            # `getattr(settings, "SCALE")` loads a constant next, and reads only that one attribute.
            if step.opname.startswith("LOAD") and steps[i + 1].opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                is_named = steps[i + 1].opname == "LOAD_CONST" and steps[i + 2].opname in _AFTER_A_NAME
                found.passed.update(() if is_named else _texts(step.argval))
    return found


def _texts(value: object) -> list[str]:
    return [
        text for text in (value if isinstance(value, tuple | frozenset) else [value]) if isinstance(text, str)
    ]


def contents(cell: CellType) -> list[Any]:
    """A closure cell's value in a list, which is empty if the cell is."""
    with suppress(ValueError):
        return [cell.cell_contents]
    return []


@dataclass(eq=False)
class Namespace:
    """Stands for a module's globals. It loads empty, and each function adds what it reads."""

    variables: dict[str, Any]


@dataclass(eq=False)
class Globals:
    """Stands for what a function reads from its module, and imports when it is called."""

    function: FunctionType


_NAMED = (type, FunctionType, ModuleType, _CACHED)
_SPECIAL: tuple[Any, ...] = (
    *_NAMED,
    CodeType,
    Namespace,
    Globals,
    CellType,
    type(os.environ),
    TypeVar,
    NewType,
)


class CodePickler(cloudpickle.Pickler):
    """Pickles code from a library or ``code_paths`` by name, and any other code by value."""

    def __init__(self, seen: set[Any], buffer_callback: BufferCallback | None = None) -> None:
        self._file = io.BytesIO()
        # cloudpickle's table is a ChainMap, which is slow to ask about each object.
        self.dispatch_table = dict(super().dispatch_table)
        super().__init__(self._file, protocol=5, buffer_callback=buffer_callback)
        self.seen = seen
        self._namespaces: dict[int, Namespace] = {}
        self._modules: list[ModuleType] = []  # the user's modules that the pickled code refers to
        self._assigned: set[tuple[int, str]] = set()
        self._usage = Usage(words={"__getattr__"})  # the names in all code pickled so far

    def dumps(self, obj: Any) -> bytes:
        self.dump(obj)
        return self._file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, _SPECIAL):
            return NotImplemented
        if isinstance(obj, _NAMED):
            return self._reduce_named(obj)
        if isinstance(obj, CodeType | Namespace | Globals):
            return self.reduce_code(obj)
        if isinstance(obj, CellType):
            state = {"cell_contents": value for value in contents(obj)}  # noqa: B035
            return CellType, (), (state, None), None, None, restoring.set_attributes
        if obj is os.environ or obj is os.environb:
            return getattr, (os, "environ" if obj is os.environ else "environb")
        if isinstance(obj, TypeVar) and not is_library(obj.__module__):
            limits = obj.__bound__, obj.__constraints__, obj.__covariant__, obj.__contravariant__
            return _make_typevar, (obj.__name__, *limits, None)
        if isinstance(obj, NewType) and not is_library(obj.__module__):
            return operator.getitem, ([obj.__supertype__], 0)
        return NotImplemented

    def _reduce_named(self, obj: Any) -> Any:
        if isinstance(obj, ModuleType):
            module, name, is_found = obj.__name__, "", sys.modules.get(obj.__name__) is obj
        else:
            module, name = obj.__module__ or "builtins", getattr(obj, "__qualname__", "")
            is_found = _lookup_module_and_qualname(obj) is not None
        if (package := archives.given.get()) and (obj is importlib or obj is importlib.import_module):
            return self.reduce_stored(f"{package.__name__}.importlib", name)
        if is_found and (stored := archives.stored_name(module)):
            self.seen.update(base.__module__ for base in getattr(obj, "__mro__", ()))
            return self.reduce_stored(stored, name)
        is_builtin = (
            module == "builtins" and isinstance(obj, type) and (is_found or obj in _BUILTIN_TYPE_NAMES)
        )
        if is_builtin or (
            is_found and is_library(module) and (isinstance(obj, _CACHED) or _should_pickle_by_reference(obj))
        ):
            self.seen.add(module)
            return super().reducer_override(obj) if is_builtin else NotImplemented
        return self.reduce_code(obj)

    def reduce_stored(self, module: str, name: str) -> Any:
        self.seen.add(module.partition(".")[0])
        return restoring.stored, (module, name)

    def reduce_code(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            self.seen.add(BYTECODE)
            return NotImplemented
        if isinstance(obj, Namespace):
            if obj is not (first := self._namespaces.setdefault(id(obj.variables), obj)):
                return operator.getitem, ([first], 0)
            return restoring.namespace, (str(obj.variables.get("__name__")),)
        if isinstance(obj, Globals):
            assignments = self._globals(obj.function)
            return tuple, (), assignments, None, None, restoring.set_globals
        if isinstance(obj, ModuleType):
            self._modules.append(obj)
            arguments = [self._namespace(vars(obj))], 0
            return operator.getitem, arguments, self._attributes(), None, None, restoring.set_globals
        if isinstance(obj, _CACHED):
            return restoring.cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, type):
            return self._reduce_class(obj)
        attributes = {name: getattr(obj, name) for name in (*_ATTRIBUTES, "__annotations__")} | vars(obj)
        home = sys.modules.get(name := obj.__globals__.get("__name__", ""))
        is_named = home and vars(home) is obj.__globals__ and (archives.stored_name(name) or _is_named(home))
        module, reads = (home, None) if is_named else (self._namespace(obj.__globals__), Globals(obj))
        parts = obj.__code__, module, obj.__closure__
        return restoring.function, parts, (attributes, reads), None, None, restoring.set_attributes

    def _reduce_class(self, kind: type) -> Any:
        make, (*described, _, extra), (members, slots), *rest = _dynamic_class_reduce(kind)
        members.pop("__slotnames__", None)  # pickle caches this on first use, which would change the checksum
        # Drop cloudpickle's tracking id. With it, loading would overwrite the class that the caller is using.
        arguments = (*described, None, extra)
        return make, arguments, (members | {"__qualname__": kind.__qualname__}, slots), *rest

    def _namespace(self, variables: dict[str, Any]) -> Namespace:
        return self._namespaces.setdefault(id(variables), Namespace(variables))

    def _globals(self, function: FunctionType) -> list[tuple[Namespace, str, Any]]:
        used, variables = usage(function.__code__), function.__globals__
        values = {name: variables[name] for name in sorted(used.globals & variables.keys())}
        values |= self._imports(function)
        held = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, value in [*values.items(), *((name, v) for name, cell in held for v in contents(cell))]:
            if isinstance(value, ModuleType):
                if name in used.passed:
                    self._usage.passed.add(value.__name__.rpartition(".")[2])
                values |= {f"<uses {part.__name__}>": part for part in _submodules(value, used.words)}
        self._usage.words |= used.words | (used.globals & _REFLECTION)
        self._usage.passed |= used.passed
        return [(self._namespace(variables), *pair) for pair in values.items()] + self._attributes()

    def _imports(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        """The user's modules that a function imports when it is called, by the globals that will hold them."""
        variables, statements = function.__globals__, usage(function.__code__).imports
        importer = cast(Any, function).__builtins__.get("__import__")
        package = (
            archives.given.get() if importer is builtins.__import__ else variables.get(restoring.ARCHIVE)
        )
        if package and statements:
            yield restoring.ARCHIVE, package
        for name, fromlist, level in statements:
            key, top = restoring.import_key(name, fromlist, level), name.partition(".")[0]
            if key in variables:
                yield key, variables[key]
            elif not level and package and top in package.__names__:
                continue
            elif not level and is_library(name):
                self.seen.add(name)
            else:
                with suppress(ImportError):  # the function may expect that, or never come to this line
                    yield key, importer(name, variables, None, fromlist, level)

    def _attributes(self) -> list[tuple[Namespace, str, Any]]:
        """The attributes of the user's modules that the code so far may read, and that are not stored yet."""
        assignments, used = [], self._usage
        for module in self._modules:
            variables = vars(module)
            names = used.words & variables.keys() - {"__builtins__"}
            if used.words & _REFLECTION and module.__name__.rpartition(".")[2] in used.passed:
                names |= {name for name, value in variables.items() if _may_be_looked_up(name, value)}
            for name in sorted(names):
                if (id(variables), name) not in self._assigned:
                    self._assigned.add((id(variables), name))
                    assignments.append((self._namespace(variables), name, variables[name]))
        return assignments


def _is_named(module: ModuleType) -> bool:
    return is_library(module.__name__) and _should_pickle_by_reference(module)


def _submodules(module: ModuleType, words: set[str]) -> Iterator[ModuleType]:
    """The submodules that code reaches as attributes, such as ``stats`` in ``scipy.stats.norm``."""
    for word in sorted(words) if _is_named(module) or archives.stored_name(module.__name__) else ():
        part = sys.modules.get(name := f"{module.__name__}.{word}")
        if getattr(part, "__name__", None) == name and isinstance(part, ModuleType):
            yield part
            yield from _submodules(part, words)


def _may_be_looked_up(name: str, value: object) -> bool:
    """Whether to store a module's attribute for code that computes names, as with ``getattr``.

    All are stored, except those that look like secrets or that came from the environment.
    """
    read = usage(value.__code__).globals if isinstance(value, FunctionType) else ()
    if name.startswith(("__", "<")) or any(map(masking.is_secret, (name, *read))):
        return False
    if isinstance(value, dict):
        return "PATH" not in value and not any(map(masking.is_secret, value))
    return not (isinstance(value, str) and value in os.environ.values())
