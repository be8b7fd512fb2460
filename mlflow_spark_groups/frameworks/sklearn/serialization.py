"""A compiled scikit-learn model as bytes, without the arrays that its program already holds.

The model is pickled with its arrays kept out of the stream. An array that the program's numbers already
hold becomes a reference to them, and scikit-learn's trees are rebuilt from the program's trees and the
statistics that scoring does not need. docs/format.md gives the bytes.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from mlflow_spark_groups.columns.arrays import positions
from mlflow_spark_groups.compiled.layout import HEAD_NUMBERS, TREES, Flat, trees_of
from mlflow_spark_groups.compiled.program import Trees
from mlflow_spark_groups.pack.code import pickling
from mlflow_spark_groups.pack.code.pickling import Needs

LITERAL, NUMBERS, NODES, VALUES, WIDE_NODES = range(5)
_COUNTS = struct.Struct("<QQ")  # buffers, bytes of pickle
_BUFFER = struct.Struct("<BQQ")  # source, start, bytes
_SPLIT = [("left_child", "<i8"), ("right_child", "<i8"), ("feature", "<i8"), ("threshold", "<f8")]
_REST = [
    *(("impurity", "<f8"), ("n_node_samples", "<i8"), ("weighted_n_node_samples", "<f8")),
    ("missing_go_to_left", "u1"),
]
# scikit-learn's node records, before release 1.10 and from it on.
_LAYOUTS = {
    NODES: np.dtype([*_SPLIT, *_REST], align=True),
    WIDE_NODES: np.dtype([*_SPLIT, ("left_cat_bitset", "<u4", 8), *_REST, ("split_kind", "i1")], align=True),
}
_SOURCES = {layout: source for source, layout in _LAYOUTS.items()}
NODE_FIELDS = set(_LAYOUTS[WIDE_NODES].names or ())
_UNDEFINED = -2  # scikit-learn's feature and threshold at a leaf
_LARGEST_SEARCH = 1 << 20
# Columns of a node's statistics.
_ROWS, _WEIGHT, _IMPURITY, _VALUE = range(4)


def dump(model: Any, flat: Flat, needs: Needs) -> bytes:
    buffers: list[pickle.PickleBuffer] = []
    stream = pickling.dumps(model, needs, buffers.append)
    arrays: list[Any] = [memoryview(buffer).obj for buffer in buffers]
    node_at = [i for i, array in enumerate(arrays[:-1]) if getattr(array, "dtype", None) in _SOURCES]
    statistics = _pack_trees([arrays[i] for i in node_at], [arrays[i + 1] for i in node_at], flat)
    sources: dict[int, int] = {}
    for i in () if statistics is None else node_at:
        sources[i], sources[i + 1] = _SOURCES[arrays[i].dtype], VALUES
    # No array of a model is among its trees' numbers, which are most of a program's.
    searched = flat.numbers[: flat.code[HEAD_NUMBERS]] if flat.code[TREES] else flat.numbers
    numbers = searched[:_LARGEST_SEARCH].tobytes()
    ends, table, literals = [0] * (WIDE_NODES + 1), [], []
    for i, buffer in enumerate(buffers):
        raw, source = buffer.raw(), sources.get(i, LITERAL)
        if source == LITERAL and (start := numbers.find(raw)) >= 0:
            table.append(_BUFFER.pack(NUMBERS, start, len(raw)))
            continue
        table.append(_BUFFER.pack(source, ends[source], len(raw)))
        ends[source] += len(raw)
        if source == LITERAL:
            literals.append(raw)
    return b"".join([_COUNTS.pack(len(table), len(stream)), *table, stream, *literals, statistics or b""])


def load(data: bytes, flat: Flat) -> Any:
    count, stream_size = _COUNTS.unpack_from(data)
    stream_at = _COUNTS.size + count * _BUFFER.size
    table = list(_BUFFER.iter_unpack(data[_COUNTS.size : stream_at]))
    rest = memoryview(data)[stream_at + stream_size :]
    sources = [rest, memoryview(flat.numbers.tobytes())]
    if statistics := rest[sum(size for source, _, size in table if source == LITERAL) :]:
        is_wide = any(source == WIDE_NODES for source, _, _ in table)
        nodes, values = _unpack_trees(statistics, flat, is_wide)
        sources += (array.reshape(-1).view(np.uint8).data for array in (nodes, values, nodes))
    buffers = [bytearray(sources[source][start : start + size]) for source, start, size in table]
    return pickling.loads(data[stream_at : stream_at + stream_size], buffers)


def _structure(trees: Trees, is_wide: bool) -> Iterator[tuple[str, np.ndarray]]:
    is_leaf = trees.feature < 0
    yield "left_child", trees.left
    yield "right_child", trees.right
    yield "feature", np.where(is_leaf, _UNDEFINED, trees.feature)
    yield "threshold", np.where(is_leaf, _UNDEFINED, trees.threshold)
    if not is_wide:
        yield "missing_go_to_left", trees.missing_left


def _children(trees: Trees) -> tuple[np.ndarray, np.ndarray]:
    roots = np.arange(len(trees.left)) - positions(trees.sizes)
    return trees.left + roots, trees.right + roots


def _merge(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Guess parents' statistics from their children's. Only correctly rounded operations may be used."""
    merged = left + right
    with np.errstate(all="ignore"):
        share = (left[:, _WEIGHT] / merged[:, _WEIGHT])[:, None]
        gap = left[:, _IMPURITY:] - right[:, _IMPURITY:]
        merged[:, _IMPURITY:] = right[:, _IMPURITY:] + share * gap
        spread = sum(gap[:, k] * gap[:, k] for k in range(1, gap.shape[1]))
        merged[:, _IMPURITY] += share[:, 0] * (1 - share[:, 0]) * spread
    merged[~np.isfinite(merged)] = 0  # the bits of a NaN differ between processors
    return merged


def _leaf_guess(trees: Trees) -> np.ndarray:
    return np.hstack([np.zeros((len(trees.values), _VALUE)), trees.values])


def _pack_trees(node_arrays: list[Any], value_arrays: list[Any], flat: Flat) -> bytes | None:
    """The nodes' statistics XORed with a guess at them, or None if these are not the program's trees."""
    if not node_arrays or len(node_arrays) != flat.code[TREES]:
        return None
    trees = trees_of(flat)
    nodes = np.frombuffer(b"".join(node_arrays), node_arrays[0].dtype)
    is_wide = _SOURCES[nodes.dtype] == WIDE_NODES
    if is_wide and nodes["left_cat_bitset"].any():
        return None
    values = np.frombuffer(b"".join(value_arrays))
    if values.size != trees.values.size or not all(
        np.array_equal(nodes[name], part) for name, part in _structure(trees, is_wide)
    ):
        return None
    recorded = (nodes["n_node_samples"], nodes["weighted_n_node_samples"], nodes["impurity"])
    statistics = np.column_stack([*recorded, values.reshape(trees.values.shape)])
    guess, splits = _leaf_guess(trees), np.flatnonzero(trees.feature >= 0)
    left, right = _children(trees)
    guess[splits] = _merge(statistics[left[splits]], statistics[right[splits]])
    difference = statistics.view(np.uint64) ^ guess.view(np.uint64)
    # Leaves come first and the bytes are transposed, which puts the zeros together for the compressor.
    order = np.argsort(trees.feature >= 0, kind="stable")
    planes = list(difference[order].view(np.uint8).T)
    if is_wide:  # at a leaf, these two depend on how the tree was grown
        planes += [nodes["split_kind"][order], (nodes["missing_go_to_left"] ^ trees.missing_left)[order]]
    return b"".join(plane.tobytes() for plane in planes)


def _unpack_trees(data: memoryview, flat: Flat, is_wide: bool) -> tuple[np.ndarray, np.ndarray]:
    trees = trees_of(flat)
    is_split, statistics = trees.feature >= 0, _leaf_guess(trees)
    bits, difference = statistics.view(np.uint64), np.empty(statistics.shape, np.uint64)
    stored = np.frombuffer(data, np.uint8).reshape(-1, len(is_split))
    order = np.argsort(is_split, kind="stable")
    difference[order] = stored[: -2 if is_wide else None].T.copy().view(np.uint64)
    bits ^= difference
    left, right = _children(trees)
    levels, reached = [], np.cumsum(trees.sizes) - trees.sizes
    while len(splits := reached[is_split[reached]]):
        levels.append(splits)
        reached = np.concatenate([left[splits], right[splits]])
    for splits in reversed(levels):
        guess = _merge(statistics[left[splits]], statistics[right[splits]])
        bits[splits] = guess.view(np.uint64) ^ difference[splits]
    nodes = np.zeros(len(is_split), _LAYOUTS[WIDE_NODES if is_wide else NODES])
    if is_wide:
        nodes["split_kind"][order] = stored[-2].view(np.int8)
        nodes["missing_go_to_left"][order] = stored[-1] ^ trees.missing_left[order]
    for name, part in _structure(trees, is_wide):
        nodes[name] = part
    nodes["n_node_samples"], nodes["weighted_n_node_samples"], nodes["impurity"] = statistics[:, :_VALUE].T
    return nodes, np.ascontiguousarray(statistics[:, _VALUE:])
