"""One module per model library: all that the project knows about it.

A framework module defines ``FRAMEWORK``, a :class:`Framework`, and has a line in ``_BY_PACKAGE``.
"""

from __future__ import annotations

from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from mlflow_spark_groups.errors import DamagedPackError
from mlflow_spark_groups.frameworks.base import Framework

# The package (or module) that defines a model's class -> the module here that knows it.
_BY_PACKAGE = {
    "sklearn": "sklearn",
    "lightgbm": "lightgbm",
    "xgboost": "xgboost",
    "torch": "torch",
    "pyspark": "sparkml",
    f"{__name__}.mleap": "mleap",
}
_PLAIN = Framework()


@cache
def named(name: str) -> Framework:
    """The framework that a shard's ``kind`` column names."""
    if name == _PLAIN.kind:
        return _PLAIN
    if name not in _BY_PACKAGE.values():
        raise DamagedPackError(
            f"The pack holds models of the unknown kind {name!r}. Upgrade mlflow-spark-groups."
        )
    return import_module(f"{__name__}.{name}").FRAMEWORK


def of(model: Any) -> Framework:
    """The framework of a model's class, or of its nearest base class that has one."""
    return _of_class(type(model))  # type: ignore[arg-type]


@lru_cache(1024)  # bounded, since loading a pack makes new classes
def _of_class(kind: type) -> Framework:
    for base in kind.__mro__:
        for package, name in _BY_PACKAGE.items():
            if f"{base.__module__}.".startswith(f"{package}."):
                return named(name)
    return _PLAIN
