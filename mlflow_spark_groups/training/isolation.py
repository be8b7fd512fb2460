"""Fitting in child processes, side by side, where a crash or an overrun costs one group and not the job."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from itertools import takewhile
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

import cloudpickle
import joblib

from mlflow_spark_groups.engines.spark import shipping, threads
from mlflow_spark_groups.errors import TrainingError
from mlflow_spark_groups.training import fit_worker

# Not a fork: OpenMP hangs in the copy of a process that has used it.
# Collecting garbage while importing only takes time, so `serve` turns it on afterwards.
_PROGRAM = (
    f"import gc, sys; gc.disable(); sys.path[:] = sys.argv[3:]; from {fit_worker.__name__} import serve; "
    "serve(*map(int, sys.argv[1:3]))"
)
OnAnswer = Callable[[Any, float], None]  # takes a call's result, or a `Crash`, and its seconds


class Crash(str):
    """The worker ended during a call. The text is a message on one line, then where the worker was."""


class _Worker:
    """A child process that runs `fit_worker.serve`, and imports what a fit needs as soon as it starts."""

    def __init__(self, cores: int | None) -> None:
        self.cores, self.idle_since = cores, time.time()
        self.link, theirs = Pipe()
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115  # it lives as long as the child
        with theirs:
            files = theirs.fileno(), self._stack.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, files), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=files,
                start_new_session=True,
                env=_environment(cores),
            )

    def send(self, message: object) -> None:
        with suppress(OSError):  # reading its answer will tell that it has ended
            self.link.send(message)

    def last_words(self, timeout: float | None) -> Crash:
        code = self.process.wait()
        if code == -signal.SIGALRM and timeout:
            message = f"TimeoutError: the fit took longer than timeout={timeout:g}."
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
        inner = takewhile(lambda line: not line.endswith(f" in {fit_worker.answers.__name__}"), lines)
        frames = [line for line in inner if line.startswith("  File") and not line.startswith(ours)]
        where = ["Traceback (most recent call last):", *reversed(frames)] if frames else []
        return Crash("\n".join([message, *where]))

    def end(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group that has ended
            os.killpg(self.process.pid, signal.SIGKILL)  # with any workers that a fit started
        self.process.wait()
        self.link.close()
        self._stack.close()


# Workers that no job uses. Their imports take a second or two, so they are started early and kept a while.
_spares: deque[_Worker] = deque()
os.register_at_fork(after_in_child=_spares.clear)


def _environment(cores: int | None) -> dict[str, str]:
    return dict(os.environ) | (threads.pool_sizes(cores) if cores else {})


def _share_of_cores(count: int) -> int | None:
    """A lone worker keeps the limits of this process."""
    return max(1, joblib.cpu_count() // count) if count > 1 else None


def _take(count: int) -> list[_Worker]:
    workers, cores = list[_Worker](), _share_of_cores(count)
    with suppress(IndexError):
        while cores and len(workers) < count:
            spare = _spares.pop()
            is_fresh = time.time() - spare.idle_since < fit_worker.IDLE_SECONDS * 0.9
            if is_fresh and spare.cores == cores and not spare.link.poll():  # only its end can be read
                workers.append(spare)
            else:
                spare.end()
    return workers + [_Worker(cores) for _ in range(count - len(workers))]


def process_count(n_jobs: int | None, groups: int) -> int:
    """What ``n_jobs`` means in scikit-learn, without idle workers. Only 1 is this process itself."""
    asked = max(1, joblib.cpu_count() + 1 + n_jobs) if n_jobs and n_jobs < 0 else n_jobs or 1
    return int(min(asked, max(groups, 2)))


def start_early(count: int) -> None:
    """Let the workers of a `FitPool` that is still to come do their imports meanwhile."""
    if count > 1:
        _spares.extend(_take(count))


@atexit.register
def end_spares() -> None:
    while _spares:
        _spares.pop().end()


class InProcess:
    """A `FitPool`'s interface, for calls in this process."""

    def __init__(self, setup: fit_worker.Setup) -> None:
        self._function = setup()

    def submit(self, arguments: tuple[Any, ...], on_answer: OnAnswer) -> None:
        on_answer(*fit_worker.timed(self._function, arguments))

    def finish(self) -> None:
        pass


class FitPool:
    """Calls the function that ``setup`` makes in ``count`` workers, and replaces a worker that crashes.

    It has no threads: answers are handed on from within `submit` and `finish`, in the order in which they come.
    """

    def __init__(self, setup: fit_worker.Setup, count: int, timeout: float | None) -> None:
        self._setup, self._count, self._timeout = setup, count, timeout
        self._waiting: deque[tuple[tuple[Any, ...], OnAnswer]] = deque()
        self._answered: deque[Callable[[], None]] = deque()
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, OnAnswer | None] = {}  # None while it sets up

    def submit(self, arguments: tuple[Any, ...], on_answer: OnAnswer) -> None:
        """Returns once a worker has the call."""
        self._waiting.append((arguments, on_answer))
        self._run_while(lambda: bool(self._waiting))

    def finish(self) -> None:
        """Returns once every call is answered."""
        self._run_while(lambda: bool(self._waiting) or any(self._busy.values()))

    def _run_while(self, condition: Callable[[], bool]) -> None:
        while True:
            # Workers get their next calls first, so that they need not wait while answers are stored.
            while self._waiting and self._idle:
                worker = self._idle.pop()
                arguments, self._busy[worker] = self._waiting.popleft()
                worker.send(arguments)
            while self._answered:
                self._answered.popleft()()
            if not condition():
                return
            if self._waiting and (lacking := self._count - len(self._idle) - len(self._busy)):
                cores = _share_of_cores(self._count)
                self._enlist(_take(lacking) if lacking == self._count else [_Worker(cores)])
            if not (self._waiting and self._idle):
                answering = wait([worker.link for worker in self._busy])
                for worker in [worker for worker in self._busy if worker.link in answering]:
                    self._receive(worker)

    @cached_property
    def _job(self) -> bytes:
        cores = _share_of_cores(self._count)
        work = partial(fit_worker.answers, self._setup, fit_worker.Surroundings.here(), cores)
        return cloudpickle.dumps(shipping.ship(work, False))

    def _enlist(self, workers: list[_Worker]) -> None:
        self._busy |= dict.fromkeys(workers)
        for worker in workers:
            worker.send((_environment(worker.cores), os.getcwd(), sys.path, self._job))

    def _receive(self, worker: _Worker) -> None:
        on_answer = self._busy[worker]
        try:
            answer = worker.link.recv()
        except (EOFError, OSError):
            answer = worker.last_words(self._timeout), 0.0
            del self._busy[worker]
            worker.end()
            if on_answer is None:
                raise TrainingError(
                    f"The process for the fits ended as it started, with the code {worker.process.returncode}. "
                    "Its error is in this process's log."
                ) from None
        else:
            del self._busy[worker]
            self._idle.append(worker)
        if isinstance(answer, Exception):
            raise answer
        if on_answer:
            self._answered.append(partial(on_answer, *answer))

    def close(self) -> None:
        """End the workers, even in the middle of a fit. Those that can serve another job are kept."""
        for worker in self._busy:
            worker.end()
        for worker in self._idle:
            worker.send(None)
            with suppress(EOFError, OSError):
                if worker.cores and worker.link.recv() == fit_worker.REUSABLE:
                    worker.idle_since = time.time()
                    _spares.append(worker)
                    continue
            worker.end()
        self._busy, self._idle = {}, []
