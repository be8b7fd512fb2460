"""Fitting in a child process, whose crash or overrun costs one group and not the job."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import sklearn

from mlflow_spark_groups.engines.spark import shipping
from mlflow_spark_groups.errors import TrainingError

# Not a fork: OpenMP hangs in the copy of a process that has used it.
_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(*map(int, sys.argv[1:3]))"
)
Setup = Callable[[], Callable[..., Any]]


class Crash(Exception):
    """The child ended during a call. The text is a message on one line, then where the child was."""


class FitProcess:
    """Calls the function that ``setup`` makes, in a child that is started anew after each crash."""

    def __init__(self, setup: Setup, timeout: float | None) -> None:
        self._task, self._timeout = (
            cloudpickle.dumps(shipping.ship(partial(_answer, setup, *_surroundings()), False)),
            timeout,
        )
        self._child: subprocess.Popen[bytes] | None = None

    def __call__(self, *arguments: Any) -> Any:
        child = self._child or self._start()
        try:
            self._link.send(arguments)
            answer = self._link.recv()
        except (EOFError, OSError):
            crash = Crash(self._last_words(child))
            self.close()
            raise crash from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _start(self) -> subprocess.Popen[bytes]:
        self._link, theirs = Pipe()
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115  # it lives as long as the child
        with theirs:
            files = theirs.fileno(), self._stack.fileno()
            command = [sys.executable, "-c", _PROGRAM, *map(str, files), *map(str, sys.path)]
            self._child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=files, start_new_session=True
            )
        try:
            self._link.send_bytes(self._task)
            self._link.recv()
        except (EOFError, OSError):
            raise TrainingError(
                f"The process for the fits ended as it started, with the code {self._child.wait()}. Its error "
                "is in this process's log."
            ) from None
        return self._child

    def _last_words(self, child: subprocess.Popen[bytes]) -> str:
        code = child.wait()
        if code == -signal.SIGALRM and self._timeout:
            message = f"TimeoutError: the fit took longer than timeout={self._timeout:g}."
        elif code == -signal.SIGKILL:
            message = (
                "The fit's process was killed, most likely for lack of memory. Pass max_rows, or add memory."
            )
        else:
            how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with the code {code}"
            message = f"The fit's process {how}."
        self._stack.seek(0)
        lines = self._stack.read().decode(errors="replace").splitlines()
        ours = f'  File "{Path(__file__).parents[1]}{os.sep}'
        inner = takewhile(lambda line: not line.endswith(f" in {_answer.__name__}"), lines)
        frames = [line for line in inner if line.startswith("  File") and not line.startswith(ours)]
        return "\n".join(
            [message, "Traceback (most recent call last):", *reversed(frames)] if frames else [message]
        )

    def close(self) -> None:
        if child := self._child:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group that has ended
                os.killpg(child.pid, signal.SIGKILL)  # with any workers that a fit started
            child.wait()
            self._link.close()
            self._stack.close()
            self._child = None


def serve(link_file: int, stack_file: int) -> None:
    """The child's program."""
    for file in (link_file, stack_file):
        os.set_inheritable(file, False)
    link = Connection(link_file)
    os.register_at_fork(after_in_child=link.close)  # a copy would hide this process's end from its parent
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(signal.SIGALRM, stack_file, all_threads=False, chain=True)
    with suppress(OSError):  # when memory runs out, Linux is to end this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    with suppress(ConnectionError, EOFError):  # the parent has gone
        for answer in pickle.loads(link.recv_bytes())(iter(link.recv, None)):
            link.send(answer)


def _surroundings() -> tuple[list[str], dict[str, Any], list[Any]]:
    """The state that a fit may depend on and a new process lacks: arguments, and settings of libraries."""
    # Filters matter only if they raise, and each would make the child import the library of its category.
    filters = list(warnings.filters) if any(action == "error" for action, *_ in warnings.filters) else []
    return sys.argv, {"sklearn": sklearn.get_config(), "numpy": np.geterr()}, filters


def _answer(
    setup: Setup,
    argv: list[str],
    settings: dict[str, Any],
    filters: list[Any],
    calls: Iterator[tuple[Any, ...]],
) -> Iterator[Any]:
    sys.argv, function = argv, setup()
    sklearn.set_config(**settings["sklearn"])
    np.seterr(**settings["numpy"])
    warnings.filters = filters or warnings.filters
    yield "ready"
    for arguments in calls:
        try:
            yield function(*arguments)
        except Exception as error:
            yield error


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)
