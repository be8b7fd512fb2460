"""What a pack needs installed. MLflow's own inference would miss libraries that load lazily."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from typing import Any

import mlflow

from mlflow_spark_groups.bootstrap import PACKAGE
from mlflow_spark_groups.internals.models import conda_environment

# What scoring imports. This package is not among them: it is on no index, so each model carries it.
_SCORING = ("cachetools", "cloudpickle", "numba", "numpy", "pandas", "pyarrow")


@cache
def _distribution(package: str) -> str | None:
    name = {"sklearn": "scikit-learn"}.get(package, package)
    try:
        return metadata.distribution(name).name
    except metadata.PackageNotFoundError:
        return next(iter(_installed().get(package, ())), None)


_installed = cache(metadata.packages_distributions)  # slow: it reads every distribution's file list
_version = cache(metadata.version)


def libraries_of(modules: Iterable[str]) -> dict[str, str]:
    """The installed distributions that these modules belong to, with their versions."""
    packages = {module.partition(".")[0] for module in modules}
    packages -= {*sys.stdlib_module_names, PACKAGE, "__main__"}
    names = sorted(filter(None, map(_distribution, packages)))
    return {name: _version(name) for name in names}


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
