"""Marks the functions that Numba may compile, without importing it. Until then they run as they are written."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Function = Callable[..., Any]
LANES = 8  # rows that descend a tree together


class Helper(NamedTuple):
    name: Function  # what kernels call, and what runs uncompiled
    body: Function  # what is compiled in its place
    options: dict[str, Any]


HELPERS: list[Helper] = []


def helper(uncompiled: Function | None = None, **options: Any) -> Callable[[Function], Function]:
    """For functions that kernels call. ``uncompiled`` stands in for a loop that is too slow in Python."""

    def mark(function: Function) -> Function:
        HELPERS.append(Helper(uncompiled or function, function, options))
        return uncompiled or function

    return mark


# `machine_code.py` gives each of the following its compiled form.


def unsigned(position: Any) -> int:
    """A position that is known not to be negative, which saves compiled code a test."""
    return int(position)


def window(array: np.ndarray, start: int, length: int) -> np.ndarray:
    """Compiled, this has none of a slice's checks, which cost more than a short column's work."""
    return array[start : start + length]


def registers() -> list[int]:
    """Room for LANES positions that the compiler can keep in registers, which it cannot do for an array."""
    return [0] * LANES


def prefetch(array: np.ndarray, position: int) -> None:
    """Ask the processor to bring an element into its cache. Any position is harmless."""
