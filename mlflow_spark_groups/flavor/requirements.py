"""What a pack needs installed. MLflow's own inference would miss libraries that load lazily."""

from __future__ import annotations

from functools import cache
from importlib import metadata
from typing import Any

import mlflow

from mlflow_spark_groups.internals.mlflow import conda_environment

# What scoring imports. This package is not among them: it is on no index, so each model carries it.
_SCORING = ("cachetools", "cloudpickle", "numba", "numpy", "pandas", "pyarrow")


_version = cache(metadata.version)


def pins(libraries: dict[str, str]) -> list[str]:
    versions = {"mlflow": mlflow.__version__} | {name: _version(name) for name in _SCORING} | libraries
    # No index has "+cpu".
    return [f"{name}=={version.partition('+')[0]}" for name, version in versions.items()]


def get_default_pip_requirements() -> list[str]:
    """The requirements of any pack. Logging adds the libraries of the pack's own models."""
    return pins({})


def get_default_conda_env() -> dict[str, Any]:
    """The conda environment that holds :func:`get_default_pip_requirements`."""
    return conda_environment(get_default_pip_requirements())
