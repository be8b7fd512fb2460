"""Compiles the kernels, or reads them from the cache. This is the only module that imports Numba."""

from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, overload, type_callable

from mlflow_spark_groups.compiled import jit, load_kernel, score_kernel

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def _primitive(function: jit.Function, typer: jit.Function, *given: Any) -> Callable[[jit.Function], Any]:
    type_callable(function)(lambda context: typer)
    return lower_builtin(function, *given)


@_primitive(jit.unsigned, lambda position: types.uint64, types.Any)
def _unsigned(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    return context.cast(builder, given[0], signature.args[0], types.uint64)


@_primitive(jit.registers, lambda: types.CPointer(types.uint64))
def _registers(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    return cgutils.alloca_once(builder, context.get_value_type(types.uint64), jit.LANES)


@_primitive(jit.window, lambda array, start, length: array, types.Array, types.Integer, types.Integer)
def _window(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    start, length = (context.cast(builder, given[i], signature.args[i], types.int64) for i in (1, 2))
    make = context.make_array(signature.args[0])
    whole, part = make(context, builder, given[0]), make(context, builder)
    if context.enable_boundscheck:  # as under NUMBA_BOUNDSCHECK=1
        room = builder.add(whole.nitems, whole.nitems.type(1))
        for edge in (start, builder.add(start, length)):
            cgutils.do_boundscheck(context, builder, edge, room)
    data, size = builder.gep(whole.data, [start]), whole.itemsize
    context.populate_array(part, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None)
    return part._getvalue()


@_primitive(jit.prefetch, lambda array, position: types.none, types.Array, types.Integer)
def _prefetch(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, given[0])
    address = builder.bitcast(builder.gep(array.data, [given[1]]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
    builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])  # to read; for every cache; data
    return context.get_dummy_value()


def _register(helper: jit.Helper) -> None:
    # Leaving out the wrappers for Python, and the counting of references, shortens compiling.
    options = _OPTIONS | helper.options | {"no_cpython_wrapper": True, "_nrt": False}
    overload(helper.name, jit_options=options, strict=False)(lambda *given: helper.body)


for _helper in jit.HELPERS:
    _register(_helper)


def build(anchor: Path) -> tuple[jit.Function, jit.Function]:
    """The kernels that load and that score.

    Numba ties its cache to the path and the date of a function's source file, which change wherever the package is
    shipped. So it is told that ``anchor`` is that file.
    """

    def compiled(function: jit.Function, example: tuple[Any, ...], **options: Any) -> jit.Function:
        moved = FunctionType(function.__code__.replace(co_filename=str(anchor)), function.__globals__)
        kernel = numba.njit(cache=True, nogil=True, **_OPTIONS, **options)(moved)
        if not numba.config.DISABLE_JIT:
            kernel.compile(tuple(map(numba.typeof, example)))
        return kernel

    code, numbers, letters, nodes, at, status = (
        np.zeros(1, kind) for kind in (np.int32, np.float64, np.uint8, load_kernel.NODE, np.int64, np.int8)
    )
    bank, matrix = (code, at, numbers, at, letters, at, at, nodes, at, at[None], at), numbers[None]
    return (
        compiled(load_kernel.load, (code, at, numbers, at, at, nodes, at, at[None]), boundscheck=True),
        compiled(score_kernel.score, (bank, (matrix, at, letters, at), at, at, at, 0, matrix, status)),
    )
