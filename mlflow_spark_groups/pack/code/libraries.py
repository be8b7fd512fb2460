"""Which modules are libraries, which a pack names and pins, and which are the user's code, which it stores."""

from __future__ import annotations

import json
import os
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata, util
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlparse

from mlflow_spark_groups.bootstrap import PACKAGE

_ALWAYS_PRESENT = {PACKAGE, "pyspark", "py4j"}  # Spark adds its two to the path without metadata
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class _Distribution(NamedTuple):
    name: str
    version: str
    is_from_folder: bool


def is_library(module_name: str) -> bool:
    """Whether a module can be expected wherever the pack's requirements are installed.

    A project that was installed from its folder, editable or not, is on no index, so it is the user's code.
    """
    top = module_name.partition(".")[0]
    if top in _ALWAYS_PRESENT or top in ("__main__", "__mp_main__"):
        return top in _ALWAYS_PRESENT
    if location := _location(top):
        return _is_library_at(top, location)
    # A module without a file is built in, made by an extension, or made by `exec`, which adds __builtins__.
    module = sys.modules.get(top)
    return top in sys.stdlib_module_names or (module is not None and not hasattr(module, "__builtins__"))


def versions(modules: Iterable[str]) -> dict[str, str]:
    """The distributions that these modules belong to, with their versions."""
    tops = {module.partition(".")[0] for module in modules} - {*sys.stdlib_module_names, PACKAGE}
    found = (_distribution(top, _location(top)) for top in tops if is_library(top))
    return dict(sorted((each.name, each.version) for each in found if each))


def _location(top: str) -> str:
    """The file or folder of a top-level module, which is not imported for this."""
    if (module := sys.modules.get(top)) is not None:
        facts = getattr(module, "__dict__", {})
        return next(iter(facts.get("__path__") or ()), None) or facts.get("__file__") or ""
    with suppress(ImportError, ValueError):
        if spec := util.find_spec(top):
            return (
                next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else "")
                or ""
            )
    return ""


@cache
def _is_library_at(top: str, location: str) -> bool:
    if top in sys.stdlib_module_names and location.startswith((_STANDARD_LIBRARY, sys.base_prefix)):
        return True
    if (distribution := _distribution(top, location)) and not distribution.is_from_folder:
        return True
    # Machine code cannot be pickled, so a package that has any can only be named.
    parts = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] == top)
    return any(str(getattr(part, "__file__", "")).endswith(tuple(EXTENSION_SUFFIXES)) for part in parts)


@cache
def _distribution(top: str, location: str) -> _Distribution | None:
    """The distribution whose metadata lies beside a module, and lists it."""
    folder = Path(location).parent
    likely = metadata.distributions(name={"sklearn": "scikit-learn"}.get(top, top), path=[str(folder)])
    for distribution in chain(likely, metadata.distributions(path=[str(folder)])) if location else ():
        if record := distribution.read_text("RECORD"):
            if any(f"\n{top}{end}" in f"\n{record}" for end in "/."):
                return _describe(distribution)
        # Debian and conda may omit RECORD. So does a source checkout, so trust only site-packages.
        elif folder.name.endswith("-packages"):
            listed = distribution.read_text("top_level.txt") or (distribution.name or "").replace("-", "_")
            if top in listed.split():
                return _describe(distribution)
    return None


def _describe(distribution: metadata.Distribution) -> _Distribution:
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    # conda's packages name the folder in which they were built, on another machine.
    is_from_folder = "dir_info" in origin and os.path.isdir(unquote(urlparse(origin["url"]).path))
    return _Distribution(distribution.name, distribution.version, is_from_folder)
