"""How a group's failure is described: a message on one line, then where it arose."""

from __future__ import annotations

import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mlflow_spark_groups.bootstrap import PACKAGE
from mlflow_spark_groups.training.encoder import UntriedModelError

FAILURES = (Exception, SystemExit)  # what a group's code may raise without ending the job
HEAD, TAIL = 200, 300  # characters kept of a long message; a search names its real cause last
MOST_FRAMES = 50
MOST_KEPT = 10  # exceptions, whose frames hold rows and models
_kept: ContextVar[dict[str, BaseException]] = ContextVar("kept")


def describe_error(error: BaseException) -> str:
    cause = (error.__cause__ if isinstance(error, UntriedModelError) else None) or error
    message = f"{type(cause).__name__}: {' '.join(str(cause).split())}".encode(errors="replace").decode()
    if len(message) > HEAD + TAIL:
        message = f"{message[:HEAD]} ... {message[-TAIL:]}"
    if len(kept := _kept.get({})) < MOST_KEPT:
        kept.setdefault(message, cause)
    return f"{message}\n{_traceback(cause)}".encode(errors="replace").decode()


def _traceback(error: BaseException | None) -> str:
    """Without messages, so that groups with one cause share one text, and without source, which may hold secrets."""
    parts: dict[int, str] = {}
    while error is not None and id(error) not in parts:
        frames = [
            f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not frame.f_globals.get("__name__", "").startswith(f"{PACKAGE}.")
        ]
        parts[id(error)] = "".join(frames[-MOST_FRAMES:]) + type(error).__name__
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return "Traceback (most recent call last):\n" + "\nwhich led to:\n".join(reversed(parts.values()))


@contextmanager
def keeping_exceptions() -> Iterator[None]:
    """Inside this block, `exception_for` finds the first few exceptions that this thread described."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def exception_for(message: str) -> BaseException | None:
    return _kept.get({}).get(message)


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """End this process if the block takes longer, even in native code. Only a `FitPool` worker has a limit."""
    if seconds:
        signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        if seconds:
            signal.setitimer(signal.ITIMER_REAL, 0)
