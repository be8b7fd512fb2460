"""Numba's decorator, with a cache that works where the package's folder is read-only or in a zip."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mlflow_spark_groups.bootstrap import package_folder, private_folder

_FOLDER = package_folder() / "compiled"
# Numba watches only the file that defines a kernel, though constants of its neighbours are compiled in.
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_FOLDER.glob("*.py"))))).hexdigest()[:12]


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{_SOURCES}"
        if not os.path.exists(source := function.__code__.co_filename):
            # It is in a zip, and Numba caches only what has a source file, so name the extracted one.
            function.__code__ = function.__code__.replace(co_filename=str(_FOLDER / Path(source).name))
        chosen = numba.config.CACHE_DIR
        if not chosen and not os.access(_FOLDER, os.W_OK):
            numba.config.CACHE_DIR = str(private_folder() / "kernels")
        try:
            return numba.njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(
                function
            )
        finally:
            numba.config.CACHE_DIR = chosen

    return decorate


def helper(**options: Any) -> Any:
    """For functions that only kernels call. Leaving out their Python wrappers shortens the first compile."""
    return numba.njit(
        error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, **options
    )


@intrinsic(prefer_literal=True)
def registers(typing: Any, count: Any) -> Any:
    """Room for a few uint64 values that the compiler can keep in registers, which it cannot do for an array."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(types.uint64), count.literal_value)

    return types.CPointer(types.uint64)(count), generate


@intrinsic
def window(typing: Any, array: Any, start: Any, length: Any) -> Any:
    """``array[start : start + length]`` without a slice's checks, which cost more than a short column's work."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        whole = context.make_array(array)(context, builder, given[0])
        part = context.make_array(array)(context, builder)
        if context.enable_boundscheck:  # as under NUMBA_BOUNDSCHECK=1
            room = builder.add(whole.nitems, whole.nitems.type(1))
            for edge in (given[1], builder.add(given[1], given[2])):
                cgutils.do_boundscheck(context, builder, edge, room)
        data, size = builder.gep(whole.data, [given[1]]), whole.itemsize
        context.populate_array(part, data=data, shape=[given[2]], strides=[size], itemsize=size, meminfo=None)
        return part._getvalue()

    return array(array, types.int64, types.int64), generate
