"""The program of a child process that fits. `isolation.py` is the parent's side.

For each job the parent sends the work, then the arguments of one call at a time, then None.
"""

from __future__ import annotations

import faulthandler
import gc
import importlib
import os
import pickle
import signal
import site
import sys
import sysconfig
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sklearn

from mlflow_spark_groups.engines.spark.threads import task_threads

IDLE_SECONDS = 300  # after which a worker without a job ends, as joblib's do
REUSABLE = "reusable"
Setup = Callable[[], Callable[..., Any]]


class Surroundings(NamedTuple):
    """The state that a fit may depend on and a new process lacks: arguments, and settings of libraries."""

    argv: list[str]
    sklearn_config: dict[str, Any]
    numpy_errors: Any
    filters: list[Any]

    @classmethod
    def here(cls) -> Surroundings:
        # Filters matter only if they raise, and each would make the child import the library of its category.
        raises = any(action == "error" for action, *_ in warnings.filters)
        return cls(sys.argv, sklearn.get_config(), np.geterr(), list(warnings.filters) if raises else [])


def serve(link_file: int, stack_file: int) -> None:
    for file in (link_file, stack_file):
        os.set_inheritable(file, False)
    link = Connection(link_file)
    os.register_at_fork(after_in_child=link.close)  # a copy would hide this process's end from its parent
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(signal.SIGALRM, stack_file, all_threads=False, chain=True)
    with suppress(OSError):  # when memory runs out, Linux is to end this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    importlib.import_module(f"{__package__}.task")  # while the parent is still planning the job
    gc.freeze()
    gc.enable()
    with suppress(ConnectionError, EOFError):  # the parent has gone
        while link.poll(IDLE_SECONDS):
            environment, folder, sys.path[:], work = link.recv()
            os.environ.clear()
            os.environ.update(environment)
            os.chdir(folder)
            importlib.invalidate_caches()
            for answer in pickle.loads(work)(iter(link.recv, None)):
                link.send(answer)
            link.send(REUSABLE if _has_only_libraries() else None)


def timed(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def answers(
    setup: Setup, surroundings: Surroundings, cores: int | None, calls: Iterator[tuple[Any, ...]]
) -> Iterator[Any]:
    """None once it is ready, then each call's result and seconds. An exception stands in for either."""
    sys.argv = surroundings.argv
    sklearn.set_config(**surroundings.sklearn_config)
    np.seterr(**surroundings.numpy_errors)
    with task_threads(cores), warnings.catch_warnings():
        try:
            function = setup()
            warnings.filters = surroundings.filters or warnings.filters
            yield None
            for arguments in calls:
                yield timed(function, arguments)
        except Exception as error:
            yield error
            for _ in calls:  # the parent ends the job
                pass


def _has_only_libraries() -> bool:
    """The user may edit and reload a module of their own, and this process would go on with the old one."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    installed = tuple(f"{folder}{os.sep}" for folder in (*folders, Path(__file__).parents[1]))
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return all(file.startswith(installed) for file in files if isinstance(file, str))


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)
