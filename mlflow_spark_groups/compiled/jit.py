"""Numba's decorator, with a cache that works where the package's folder is read-only."""

import os
from collections.abc import Callable
from typing import Any

import numba

from mlflow_spark_groups.bootstrap import private_folder


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        chosen = numba.config.CACHE_DIR
        if not chosen and not os.access(os.path.dirname(__file__), os.W_OK):
            numba.config.CACHE_DIR = str(private_folder() / "kernels")
        try:
            return numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function)
        finally:
            numba.config.CACHE_DIR = chosen

    return decorate


def helper(function: Callable[..., Any]) -> Any:
    """A function that only kernels call. Leaving out its Python wrapper shortens the first compile."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)(
        function
    )
