"""A dense float32 layer that skips its input's zeros, which after a ReLU are about half of it.

The weights are cut into tiles that fit the processor's first cache. For one row and one tile, the sums stay
in vector registers while each non-zero input adds its row of weights.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from mlflow_spark_groups.compiled.jit import kernel

LANES, REGISTERS = 8, 12  # AVX2 has sixteen registers of eight floats
WIDTH = LANES * REGISTERS  # outputs in a tile
DEPTH = 64  # inputs in a tile
ROWS = 256  # that pass over a tile while it is in the cache


def tile_weights(weight: np.ndarray) -> np.ndarray:
    """From (outputs, inputs) to (output tile, input tile, input, output), padded with zeros."""
    outputs, inputs = weight.shape
    padded = np.pad(weight, ((0, -outputs % WIDTH), (0, -inputs % DEPTH)))
    tiles = padded.reshape(-1, WIDTH, padded.shape[1] // DEPTH, DEPTH).transpose(0, 2, 3, 1)
    memory = np.empty(tiles.size + 16, np.float32)  # aligned, so that no load spans two cache lines
    aligned = memory[-memory.ctypes.data % 64 // 4 :][: tiles.size].reshape(tiles.shape)
    aligned[...] = tiles
    return aligned


@intrinsic
def _add_rows(
    typing: Any, sums: Any, at: Any, tile: Any, places: Any, values: Any, start: Any, end: Any
) -> Any:
    """``sums[at : at + WIDTH] += values[i] * tile.flat[places[i] : places[i] + WIDTH]`` from start to end.

    Numba would keep the sums in memory, so this loop is written in its vector types.
    """

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        vector, number = ir.VectorType(ir.FloatType(), LANES), ir.IntType(64)
        sums, tile, places, values = (
            context.make_array(signature.args[i])(context, builder, given[i]).data for i in (0, 2, 3, 4)
        )
        fused = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{LANES}f32"
        )

        def vectors(floats: Any, offset: Any) -> list[Any]:
            first = builder.bitcast(builder.gep(floats, [offset]), vector.as_pointer())
            return [builder.gep(first, [number(i)]) for i in range(REGISTERS)]

        homes = vectors(sums, given[1])
        totals = [cgutils.alloca_once_value(builder, builder.load(home, align=4)) for home in homes]
        with cgutils.for_range(builder, given[6], start=given[5]) as loop:
            value = builder.insert_element(
                vector(None), builder.load(builder.gep(values, [loop.index])), number(0)
            )
            value = builder.shuffle_vector(value, value, ir.VectorType(ir.IntType(32), LANES)(None))
            place = builder.zext(builder.load(builder.gep(places, [loop.index])), number)
            for total, weights in zip(totals, vectors(tile, place), strict=True):
                builder.store(
                    builder.call(fused, [value, builder.load(weights, align=4), builder.load(total)]), total
                )
        for total, home in zip(totals, homes, strict=True):
            builder.store(builder.load(total), home, align=4)

    return types.void(sums, types.int64, tile, places, values, types.int64, types.int64), generate


@kernel()
def linear(x: np.ndarray, tiles: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    """``out = x @ weight.T + bias``, for finite weights."""
    inputs, outputs, depths = x.shape[1], out.shape[1], tiles.shape[1]
    places = np.empty(ROWS * inputs + 1, np.uint16)
    values = np.empty(ROWS * inputs + 1, np.float32)
    starts = np.zeros(depths * ROWS + 1, np.int64)
    sums = np.zeros(ROWS * WIDTH, np.float32)
    for first in range(0, len(x), ROWS):
        rows, count = min(ROWS, len(x) - first), 0
        for depth in range(depths):
            for row in range(rows):
                for i in range(min(DEPTH, inputs - depth * DEPTH)):
                    value = x[uint64(first + row), uint64(depth * DEPTH + i)]
                    places[uint64(count)], values[uint64(count)] = i * WIDTH, value
                    count += value != 0
                starts[depth * rows + row + 1] = count
        for across in range(len(tiles)):
            sums[:] = 0
            for depth in range(depths):
                tile = tiles[across, depth]
                for row in range(rows):
                    run = uint64(depth * rows + row)
                    _add_rows(sums, row * WIDTH, tile, places, values, starts[run], starts[run + uint64(1)])
            for row in range(rows):
                for i in range(min(WIDTH, outputs - across * WIDTH)):
                    column = uint64(across * WIDTH + i)
                    out[uint64(first + row), column] = sums[uint64(row * WIDTH + i)] + bias[column]
