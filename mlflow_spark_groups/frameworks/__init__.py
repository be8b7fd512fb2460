"""One adapter per model library, and the code that the adapters share.

To add a library, write one file here, named after the package that defines its model classes, such as
``catboost.py``. In it, subclass :class:`Framework`, set ``kind`` to the file's name, override what the library
does differently, and assign an instance to ``FRAMEWORK``. The file is imported when such a model is first met.
"""

from __future__ import annotations

import pkgutil
from functools import cache, lru_cache
from importlib import import_module

from mlflow_spark_groups.errors import DamagedPackError
from mlflow_spark_groups.frameworks.base import Framework

_PLAIN = Framework()
# Packs record these two adapters under other names than their packages have.
_ALIASES = {"pyspark": "sparkml", "mlflow_spark_groups": "mleap"}


def _adapter(name: str) -> Framework | None:
    if name not in (module.name for module in pkgutil.iter_modules(__path__)):
        return None
    return getattr(import_module(f"{__name__}.{name}"), "FRAMEWORK", None)


@cache
def named(name: str) -> Framework:
    """The adapter that a shard's ``kind`` column names."""
    if adapter := _PLAIN if name == _PLAIN.kind else _adapter(name):
        return adapter
    raise DamagedPackError(
        f"The pack holds models of the unknown kind {name!r}. Upgrade mlflow-spark-groups."
    )


def of(model: object) -> Framework:
    """The adapter for a model's class, or for its nearest base class that has one."""
    return _of_class(type(model))  # type: ignore[arg-type]


@lru_cache(1024)  # bounded, since loading a pack makes new classes
def _of_class(kind: type) -> Framework:
    for base in kind.__mro__:
        package = str(base.__module__).partition(".")[0]
        adapter = _adapter(_ALIASES.get(package, package))
        if adapter and f"{base.__module__}.".startswith(f"{adapter.package or adapter.kind}."):
            return adapter
    return _PLAIN
