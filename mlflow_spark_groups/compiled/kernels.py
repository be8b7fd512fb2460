"""Runs the kernels: uncompiled while the work is small, and compiled from then on.

Compiling takes about ten seconds, once per machine, and each process needs half a second to import Numba and read
the result. It is done in the calling thread, so nothing is left running.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlflow_spark_groups.bootstrap import package_folder, private_folder
from mlflow_spark_groups.compiled import load_kernel, score_kernel
from mlflow_spark_groups.errors import InputError

SETTING = "MLFLOW_SPARK_GROUPS_COMPILE"
# Seconds of uncompiled work that justify reading the cache, and compiling. Both are less than those cost, since
# a process that has had this much to do will probably have more.
WORTH_READING, WORTH_COMPILING = 0.3, 3.0


class Kernels(NamedTuple):
    load: Callable[..., bool]
    score: Callable[..., None]


class _Process:
    compiled: Kernels | None = None
    uncompiled_seconds = 0.0


def _timed(kernel: Callable[..., Any], *arguments: Any) -> Any:
    start = time.thread_time()
    with np.errstate(all="ignore"):
        result = kernel(*arguments)
    _Process.uncompiled_seconds += time.thread_time() - start
    return result


# A memoryview gives Python's integers, which are quicker than NumPy's and cannot overflow.
UNCOMPILED = Kernels(
    lambda code, *rest: _timed(load_kernel.load, memoryview(code), *rest),
    lambda bank, *rest: _timed(score_kernel.score, (memoryview(bank[0]), *bank[1:]), *rest),
)


def for_work(seconds: float) -> Kernels:
    """The kernels for work that would take about this long uncompiled."""
    if _Process.compiled:
        return _Process.compiled
    setting = os.environ.get(SETTING, "auto")
    if setting not in ("auto", "always"):
        raise InputError(f"{SETTING} is {setting!r}. Set it to 'auto' or 'always'.")
    if setting == "always":
        return compiled()
    total = _Process.uncompiled_seconds + seconds
    if total > WORTH_COMPILING or (total > WORTH_READING and _marker().exists()):
        # While another process compiles, small work goes on.
        _Process.compiled = _build(wait=seconds > WORTH_COMPILING) or _Process.compiled
    return _Process.compiled or UNCOMPILED


def compiled() -> Kernels:
    _Process.compiled = _Process.compiled or _build(wait=True)
    assert _Process.compiled
    return _Process.compiled


@cache
def _folder() -> Path:
    """The cache's folder, named after everything that the machine code depends on but the processor."""
    sources = sorted((package_folder() / "compiled").glob("*.py"))
    facts = sys.implementation.cache_tag, metadata.version("numba"), os.environ.get("NUMBA_BOUNDSCHECK")
    digest = hashlib.sha256(b"".join([repr(facts).encode(), *map(Path.read_bytes, sources)])).hexdigest()
    return Path(os.environ.get("NUMBA_CACHE_DIR") or private_folder()).absolute() / f"kernels-{digest[:24]}"


def _marker() -> Path:
    return _folder() / "ready"


def _build(wait: bool) -> Kernels | None:
    """None if another process is compiling, and there is no waiting for it."""
    _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    anchor = _folder() / "kernels.py"  # empty and never changed; it is the lock too
    with anchor.open("a") as lock:
        try:
            if not _marker().exists():
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return None
        try:
            if _marker().exists():  # any number of processes may read at once
                fcntl.flock(lock, fcntl.LOCK_UN)
            from mlflow_spark_groups.compiled import machine_code

            kernels = Kernels(*machine_code.build(anchor))
            _marker().touch()
            return kernels
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if the process has forked meanwhile
