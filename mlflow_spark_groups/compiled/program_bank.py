"""The programs of many groups, ready for the scoring kernel."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.columns.arrays import one_chunk
from mlflow_spark_groups.compiled import kernels, layout, load_kernel
from mlflow_spark_groups.compiled.input_matrix import REFUSED, Inputs, text_buffers
from mlflow_spark_groups.compiled.program import Link, Method, Program
from mlflow_spark_groups.errors import DamagedPackError, InputError

# A program's columns in a shard. A model that did not compile has empty lists.
PROGRAM_FIELDS = (
    pa.field("code", pa.list_(pa.int32())),
    pa.field("numbers", pa.list_(pa.float64())),
    pa.field("words", pa.list_(pa.string())),
    pa.field("classes", pa.string()),  # a JSON list; empty unless the model is a classifier
)


def program_columns(flats: Sequence[layout.Flat | None], classes: Sequence[Sequence[Any]]) -> list[pa.Array]:
    nothing = layout.Flat(np.zeros(0, np.int32), np.zeros(0), [])
    parts = [flat or nothing for flat in flats]
    labels = [json.dumps(list(members)) if len(members) else "[]" for members in classes]
    columns = [*([part[i] for part in parts] for i in range(3)), labels]
    return [pa.array(column, field.type) for column, field in zip(columns, PROGRAM_FIELDS, strict=True)]


def _values_and_starts(column: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    lists = one_chunk(column)
    starts = lists.offsets.to_numpy().astype(np.int64)
    return lists.flatten(), starts - starts[0]


class Bank:
    """Programs that share their inputs and their output columns.

    Parameters
    ----------
    table
        One program a row, in the columns ``PROGRAM_FIELDS``.
    inputs
        The number of features.
    classes
        All labels, in the order of the probability columns; empty for regressors.
    width
        The number of values that a regressor predicts.
    """

    def __init__(self, table: pa.Table, inputs: int, classes: Sequence[Any], width: int = 1) -> None:
        code, code_at = _values_and_starts(table["code"])
        numbers, numbers_at = _values_and_starts(table["numbers"])
        words, words_at = _values_and_starts(table["words"])
        code, numbers = code.to_numpy().copy(), numbers.to_numpy().copy()
        self.compiled = np.diff(code_at) > 0
        self.arrays: tuple[np.ndarray, ...] = ()
        if not self.compiled.any():
            return
        sets = one_chunk(table["classes"]).dictionary_encode()
        label_set = sets.indices.to_numpy().astype(np.int64)
        class_lists = [json.loads(text) for text in sets.dictionary.to_pylist()]
        n_classes = np.array([len(members) for members in class_lists])
        labels = np.zeros((len(class_lists), max(n_classes.max(), 1)), np.int64)
        column_of = {label: i for i, label in enumerate(classes)}
        try:
            for row, members in zip(labels, class_lists, strict=True):
                row[: len(members)] = [column_of[label] for label in members]
            first = code_at[:-1][self.compiled]
            link, scores = code[first + layout.LINK], code[first + layout.SCORES]
            answers = np.where((scores == 1) & (link > Link.SHARES) | (link == Link.LOGISTIC), 2, scores)
            expected = n_classes[label_set[self.compiled]] if classes else width
            sound = (code[first + layout.INPUTS] == inputs) & ((answers == expected) | (link > Link.VOTE))
            sound &= ((link >= Link.SHARES) & (link <= Link.VOTE)) == bool(classes)

            nodes_at = self._count_nodes(code, code_at)
            nodes = np.empty(nodes_at[-1], load_kernel.NODE)
            scratch = np.empty((2, np.diff(nodes_at).max()), np.int64)
            # Microseconds that the kernels take uncompiled, roughly: to visit a program, and for each row.
            trees, columns = code[first + layout.TREES], code[first + layout.WIDTH]
            terms = np.where(trees, trees, np.diff(numbers_at)[self.compiled])
            self._visit = float(100 + 300 * trees.any() + 0.02 * nodes_at[-1] / len(first))
            self._row = float(3 + 0.5 * columns.mean() + 0.25 * terms.mean())
            load = kernels.for_work(1e-6 * (len(first) * (20 + 300 * trees.any()) + 0.1 * nodes_at[-1])).load
            if not (
                sound.all() and load(code, code_at, numbers, numbers_at, words_at, nodes, nodes_at, scratch)
            ):
                raise ValueError("positions out of range")
            self._read_names(np.flatnonzero(self.compiled)[link >= Link.NEAREST], words, words_at)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise DamagedPackError(
                "A compiled model does not follow the pack format. Log it again."
            ) from error
        texts = (*text_buffers(words), words_at)
        self.arrays = (code, code_at, numbers, numbers_at, *texts, nodes, nodes_at, labels, label_set)

    def _read_names(self, slots: np.ndarray, words: pa.Array, words_at: np.ndarray) -> None:
        """Keep each distinct list of the names that `transform` gives. The first is for programs without any."""
        self._name_lists, self._name_list = [list[str]()], np.zeros(len(self.compiled), np.int32)
        if len(slots):
            lists = words.take(words_at[slots + 1] - 1).dictionary_encode()
            self._name_lists += (list(map(str, json.loads(text))) for text in lists.dictionary.to_pylist())
            self._name_list[slots] = lists.indices.to_numpy() + 1

    def _count_nodes(self, code: np.ndarray, code_at: np.ndarray) -> np.ndarray:
        slots = np.flatnonzero(self.compiled)
        slots = slots[code[code_at[slots] + layout.TREES] != 0]
        head = code_at[slots] + code[code_at[slots] + layout.HEAD_CODE]
        counts = np.zeros(len(code_at), np.int64)
        counts[slots + 1] = np.clip(code[head + code[head] + 2], 0, np.diff(code_at)[slots])
        return np.cumsum(counts)

    @classmethod
    def of(cls, program: Program) -> Bank:
        """A bank whose only slot holds this program."""
        columns = program_columns([layout.flatten(program)], [program.head.classes])
        table = pa.table(columns, schema=pa.schema(PROGRAM_FIELDS))
        return cls(table, program.inputs, program.head.classes, len(program.head.base))

    @property
    def nbytes(self) -> int:
        return 5 * len(self.compiled) + sum(array.nbytes for array in self.arrays)

    def score(
        self,
        inputs: Inputs,
        order: np.ndarray,
        starts: np.ndarray,
        slots: np.ndarray,
        method: int,
        out: np.ndarray,
        status: np.ndarray,
        names: Sequence[str] = (),
    ) -> None:
        """Score rows ``order[starts[i]:starts[i + 1]]`` with the program in ``slots[i]``.

        Positions are int64, and ``method`` is a `Method`. ``out`` is float64 and gets the method's values or, in
        one column, the position of a classifier's label. ``status`` is int8 and starts as zeros. The rows of a
        program that lacks the method are refused. If the columns of ``out`` have ``names``, each program's go
        to those of their own names, and the others are NaN.
        """
        # The rest of `order` is for other banks, whose programs are probably like these.
        groups = len(slots) * len(order) / max(int(starts[-1] - starts[0]), 1)
        score = kernels.for_work(1e-6 * (groups * self._visit + len(order) * self._row)).score
        score(self.arrays, tuple(inputs), order, starts, slots, int(method), out, status)
        for number in np.unique(self._name_list[slots]).tolist() if names else ():
            if (own := self._name_lists[number]) == list(names):
                continue
            rows = order[starts[0] : starts[-1]][np.repeat(self._name_list[slots] == number, np.diff(starts))]
            column_of = {name: column for column, name in enumerate(names)}
            if own and len(column_of.keys() & own) == len(own):
                values, out[rows] = out[rows, : len(own)], np.nan
                out[rows[:, None], [column_of[name] for name in own]] = values
            else:
                status[rows] = REFUSED


def run(program: Program, inputs: Inputs, method: int, bank: Bank) -> tuple[np.ndarray, np.ndarray]:
    """Score every row with ``Bank.of(program)``. Gives ``out`` and ``status``."""
    head, rows = program.head, inputs.matrix.shape[1]
    gives_label = method == Method.PREDICT and (head.classes or head.link == Link.NEAREST)
    width = 1 if gives_label else len(head.classes or head.base)
    out, status = np.empty((rows, width)), np.zeros(rows, np.int8)
    bank.score(inputs, np.arange(rows), np.array([0, rows]), np.zeros(1, np.int64), method, out, status)
    return out, status
