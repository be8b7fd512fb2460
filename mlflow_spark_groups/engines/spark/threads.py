"""Holds libraries to the cores of a Spark task. By default each task would start a thread per core."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from mlflow_spark_groups.internals import workers

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

# Native libraries read these when they load. Spark sets the first, and the others default to it.
# OMP_THREAD_LIMIT is left alone: code that is given fewer threads than it asked for can compute wrong results.
_POOL_SIZES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")
_JOBLIB_CORES = "LOKY_MAX_CPU_COUNT"  # what n_jobs=-1 stands for


@contextmanager
def task_threads(cores: int | None = None) -> Iterator[None]:
    """Limit OpenMP, BLAS, LightGBM, XGBoost and joblib, loaded or not, to ``cores`` or else a Spark task's."""
    with ExitStack() as undo:
        if cores := cores or _task_cores():
            oversized = [name for name in _POOL_SIZES if _count(name) > cores]
            if oversized and find_spec("threadpoolctl"):  # a scoring-only environment has none
                undo.enter_context(_loaded_pools(len(sys.modules)).limit(limits=cores))
            for name in (*oversized, _JOBLIB_CORES):
                if name in os.environ:
                    undo.callback(os.environ.__setitem__, name, os.environ[name])
                else:
                    undo.callback(os.environ.pop, name, None)
                os.environ[name] = _at_most(name, cores)
            lightgbm = _LightGBMLimit(cores, undo)
            if not lightgbm.apply():
                sys.meta_path.insert(0, lightgbm)
                undo.callback(sys.meta_path.remove, lightgbm)
        yield


def pool_sizes(cores: int) -> dict[str, str]:
    """The variables that hold a new process to this many cores."""
    return {name: _at_most(name, cores) for name in _POOL_SIZES}


def _at_most(variable: str, cores: int) -> str:
    return str(min(cores, _count(variable) or cores))


def _task_cores() -> int:
    if task := workers.task_context():
        return max(1, int(task.cpus()))
    # The scoring server that spark_udf starts has no task, but inherits the worker's environment.
    return _count("OMP_NUM_THREADS") if workers.in_spark_worker() else 0


def _count(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


@lru_cache(maxsize=1)
def _loaded_pools(modules: int) -> ThreadpoolController:
    """Finding them takes milliseconds, so it is repeated only when the number of modules has changed."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


class _LightGBMLimit:
    """LightGBM overrides OpenMP's setting, and has a limit that can only be set once it is loaded."""

    def __init__(self, cores: int, undo: ExitStack) -> None:
        self._cores, self._undo = cores, undo

    def apply(self) -> bool:
        library = getattr(sys.modules.get("lightgbm.basic"), "_LIB", None)
        if library is None or not hasattr(library, "LGBM_SetMaxThreads"):  # new in LightGBM 4.2
            return False
        library.LGBM_GetMaxThreads(ctypes.byref(before := ctypes.c_int()))
        self._undo.callback(library.LGBM_SetMaxThreads, before)
        library.LGBM_SetMaxThreads(self._cores)
        return True

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        """As an import finder it finds nothing, but sees LightGBM's package load its modules."""
        if name.startswith("lightgbm."):
            self.apply()
