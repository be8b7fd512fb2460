"""The one scoring function: find each row's model, run the kernel, and hand the rest to the models."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import Column, names, parts_of
from mlflow_spark_groups.columns.conversion import from_arrow, narrow, restore, to_moments
from mlflow_spark_groups.columns.names import locate
from mlflow_spark_groups.columns.order import sortable
from mlflow_spark_groups.columns.restored import Values
from mlflow_spark_groups.compiled.input_matrix import REFUSED, Inputs
from mlflow_spark_groups.compiled.program import METHODS, Method
from mlflow_spark_groups.errors import GroupsError, InputError, ScoringError, UnknownGroupError, warn
from mlflow_spark_groups.internals.pandas import column_names, column_values
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.traits import PREDICTION, PROBA, TRANSFORM
from mlflow_spark_groups.scoring import blending, model_loading, network_stacks, refusals, results
from mlflow_spark_groups.scoring.forecasts import ForecastBatch
from mlflow_spark_groups.scoring.kernel_inputs import for_kernel, stacked
from mlflow_spark_groups.scoring.predictor import Predictor
from mlflow_spark_groups.scoring.results import Scores

# The kernel goes round the models with about this many rows for each, so that the inputs stay in the cache.
ROWS_PER_VISIT = 4096


def score(
    pack: Pack,
    frame: pd.DataFrame | pa.Table,
    method: str,
    on_unknown: str | None = None,
    on_error: str = "error",
    needs_bounds: bool = True,
) -> Scores:
    """Without ``needs_bounds``, the result may lack the intervals, which some forecasters simulate at length."""
    if not isinstance(frame, pd.DataFrame | pa.Table):
        raise InputError(
            f"Expected a pandas DataFrame with the columns {names(pack.spec.inputs)}, but got "
            f"{type(frame).__name__}. For a Spark DataFrame, use transform."
        )
    pack = pack.for_columns(frame.column_names if isinstance(frame, pa.Table) else frame.columns)
    outputs = results.outputs_of(pack.spec, method)
    batch = _Batch(pack, frame, results.check_on_error(on_error) == "null")
    strict = results.check_on_unknown(on_unknown or pack.spec.on_unknown) == "error"
    entries, levels, records = pack.locate(batch.keys, len(frame))
    if strict and len(frame) and entries.min() < 0:
        raise unknown_group(
            pack, batch.keys, int(entries.argmin()), "Pass on_unknown='null' to give such rows a null."
        )
    if pack.spec.freq:
        coverage = pack.spec.interval if needs_bounds else None
        return ForecastBatch(pack, batch.given, batch.keys, batch.gives_nulls, coverage).scores(
            entries, levels
        )
    batch.restore(entries)
    if pack.manifest.counts.get("pooled"):
        values = batch.blend(entries, list(blending.terms(pack, entries, records)), method)
    else:
        values = batch.answer(entries, method)
    batch.warn_of_refusals()
    bounds = blending.bounds(pack, records, values[0]) if pack.spec.interval else ()
    return batch.scores(outputs, values, levels, method)._replace(bounds=bounds)


def score_by(pack: Pack, table: pa.Table, entries: np.ndarray, method: str) -> Scores:
    """Each row by the given entry alone, whatever its key. Rows that have -1 or are refused stay unanswered."""
    batch = _Batch(pack.for_columns(table.column_names), table, gives_nulls=True)
    batch.restore(entries)
    values, levels = batch.answer(entries, method), np.minimum(entries, 0).astype(np.int32)
    return batch.scores(results.outputs_of(pack.spec, method), values, levels, method)


def unknown_group(pack: Pack, keys: Sequence[pa.Array], row: int, remedy: str = "") -> UnknownGroupError:
    record = pack.record_of([column[row].as_py() for column in keys])
    if record:
        why = f"it {'failed' if record['status'] == 'failed' else 'was rejected'} in training ({record['error']})"
    else:
        why = f"it is not among the {pack.manifest.counts['ok']:,} groups that have one"
    return UnknownGroupError(
        f"Group {keyed.describe(pack.spec.keys, keys, row)} has no model: {why}. {remedy}".strip()
    )


def _runs(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values starts, then the length."""
    if len(values) == 1:  # a served row
        return np.array([0, 1])
    edges = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=edges[1:-1])
    return edges.nonzero()[0]


class _Batch:
    def __init__(self, pack: Pack, frame: pd.DataFrame | pa.Table, gives_nulls: bool) -> None:
        spec, self.count = pack.spec, len(frame)
        self.pack = pack
        self.gives_nulls = gives_nulls  # for rows that their model refuses
        is_arrow = isinstance(frame, pa.Table)
        positions = locate(names(spec.inputs), frame.column_names if is_arrow else column_names(frame))
        self.given = {
            column.name: from_arrow(frame.column(i)) if is_arrow else column_values(frame, i)
            for column, i in zip(spec.inputs, positions, strict=True)
        }
        self.keys = [keyed.canonical(self.given[key.name], key) for key in spec.keys]
        if spec.has_predict:
            self.given |= {key.name: from_arrow(v) for key, v in zip(spec.keys, self.keys, strict=True)}
        self.refused = np.zeros(self.count if gives_nulls else 0, bool)
        self.cause = ""  # of one of the refusals

    def restore(self, entries: np.ndarray) -> None:
        if self.gives_nulls:
            self._set_aside_misshapen(entries)
        self.columns = Values.restore(self.given, self.pack.spec.shown)

    def answer(self, entries: np.ndarray, method: str) -> list[np.ndarray]:
        """Each output's values, from each row's entry. Labels are given as positions in the pack's classes."""
        self.entries, self.method, self.outputs = entries, method, results.outputs_of(self.pack.spec, method)
        self.gives_labels = bool(self.pack.spec.classes) and method != PROBA
        self._is_named = method == TRANSFORM and TRANSFORM in self.pack.spec.methods
        self.values = (
            [np.zeros(self.count)]
            if self.gives_labels
            else [results.blank(output, self.count) for output in self.outputs]
        )
        (rows,) = (entries >= 0).nonzero()
        if len(rows) and self.pack.manifest.counts["compiled"]:
            rows = self.run_kernel(rows)
        if len(rows):
            self.run_models(rows)
        return self.values

    def blend(self, entries: np.ndarray, terms: list[blending.Term], method: str) -> list[np.ndarray]:
        """Like `answer`, but a pooled row gets a weighted sum: of predictions, or of probabilities."""
        is_pooled, has_classes = terms[0][0] >= 0, bool(self.pack.spec.classes)
        (values,) = self.answer(np.where(is_pooled, -1, entries), method)
        total = sum(self.answer(term, PROBA if has_classes else method)[0].T * share for term, share in terms)
        np.copyto(
            values.T, np.argmax(total, 0) if has_classes and method != PROBA else total, where=is_pooled
        )
        return [values]

    def _set_aside_misshapen(self, entries: np.ndarray) -> None:
        """Some columns of vectors become one matrix for all groups, which a single odd vector would prevent."""
        for column in self.pack.spec.features:
            if column.width and (column.spread or self.pack.manifest.counts["compiled"]):
                self.given[column.name], rows = refusals.replace_misshapen(self.given[column.name], column)
                if rows := [row for row in rows if entries[row] >= 0]:
                    self.refused[rows] = True
                    self.cause = f"Column {column.name!r} must hold vectors of {column.width} numbers."

    def warn_of_refusals(self) -> None:
        if self.cause and (count := np.count_nonzero(self.refused)):
            warn(f"{count:,} of {len(self.refused):,} rows were refused, and are null. {self.cause}")

    def scores(
        self, outputs: list[Column], values: list[np.ndarray], levels: np.ndarray, method: str
    ) -> Scores:
        if self.gives_nulls:
            levels = np.where(self.refused, -1, levels)
            values[0][self.refused] = 0  # what the kernel left there may be no label's position
        if self.pack.spec.classes and method != PROBA:
            values = [results.labels(self.pack.spec.classes, outputs[0])[values[0].astype(np.intp)]]
        return Scores(outputs, values, levels)

    @cached_property
    def _kernel_inputs(self) -> tuple[Inputs, np.ndarray]:
        return for_kernel(self.columns, self.pack.spec.model_features, self.count)

    def _by_entry(self, rows: np.ndarray, stretch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows sorted by entry within each stretch, where each run starts, and the runs' entries."""
        if len(rows) == 1:
            return rows, _runs(rows), self.entries[rows]
        packed = self.entries[rows] << 32 | rows  # sorting values is several times faster than argsort
        for start in range(0, len(rows), stretch):
            packed[start : start + stretch].sort()
        entries = packed >> 32
        starts = _runs(entries)
        return packed & 0xFFFFFFFF, starts, entries[starts[:-1]]

    def run_kernel(self, rows: np.ndarray) -> np.ndarray:
        """Score what is compiled, and give the rows that need a model's own method."""
        pack, count = self.pack, self.count
        kernel_inputs, status = self._kernel_inputs[0], self._kernel_inputs[1].copy()
        order, starts, entries = self._by_entry(rows, ROWS_PER_VISIT * pack.manifest.counts["entries"])
        blocks = pack.block_of(entries)
        slots, edges = entries - pack.block_starts[blocks], _runs(blocks)
        touched, method = blocks[edges[:-1]].tolist(), METHODS.get(self.method, Method.PREDICT)
        is_direct = len(self.values) == 1 and self.values[0].dtype == np.float64
        width = sum(values[0].size for values in self.values)
        out = self.values[0].reshape(count, -1) if is_direct else np.zeros((count, width))
        named = names(self.outputs) if self._is_named and self.outputs[0].name != PREDICTION else ()
        takes_numbers = all(values.dtype != object for values in self.values)
        pack.prefetch(dict.fromkeys(touched), programs_only=True)
        for block, first, end in zip(touched, edges[:-1].tolist(), edges[1:].tolist(), strict=True):
            if takes_numbers and (bank := pack.bank(block)).arrays:
                bank.score(
                    kernel_inputs,
                    order,
                    starts[first : end + 1],
                    slots[first:end],
                    method,
                    out,
                    status,
                    named,
                )
            else:
                status[order[starts[first] : starts[end]]] = REFUSED
        if takes_numbers and not is_direct:
            parts = np.split(
                out, np.cumsum([values[0].size for values in self.values[:-1]], dtype=int), axis=1
            )
            self.values = [
                part.reshape(v.shape).astype(v.dtype) for part, v in zip(parts, self.values, strict=True)
            ]
        if not np.count_nonzero(status):
            return rows[:0]
        self.status = status
        return rows[status[rows] > 0]

    def run_models(self, rows: np.ndarray) -> None:
        pack = self.pack
        rows, starts = self._calls(rows)
        entries, self._sorted = self.entries[rows[starts[:-1]]], rows
        self._columns, self._stacked = self.columns.take(rows), dict[str, Any]()
        pack.prefetch(np.unique(pack.block_of(entries)).tolist(), programs_only=False)
        calls = np.column_stack([entries, starts[:-1], starts[1:]])
        for entry, start, end in calls[self._run_stacks(entries, starts)].tolist():
            is_compiled = bool(pack.manifest.counts["compiled"]) and _is_compiled(pack, entry)
            if is_compiled and not model_loading.has_own_method(pack, entry):
                self._stand_by_kernel(entry, slice(start, end))
            else:
                self._run_model(entry, slice(start, end), is_compiled)

    def _run_stacks(self, entries: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Score networks of one shape together, and tell which calls are left."""
        left = np.ones(len(entries), bool)
        if not self._columns.misfits:  # such columns are typed call by call
            stacks = network_stacks.answers(self.pack, entries, starts, self._tensor_columns, self.method)
            for calls, positions, answers in stacks:
                with suppress(LookupError, ValueError):  # one by one, the group that is at fault gets named
                    self._store(answers, (), self._sorted[positions])
                    left[calls] = False
        return left

    def _tensor_columns(self) -> dict[str, Any]:
        self._stacked = self._stacked or {n: stacked(self._columns.arrays[n], n) for n in self._shown}
        return self._stacked

    def _calls(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows in the order in which models get them, and where each call starts."""
        spec = self.pack.spec
        # Each group goes alone, even to a fallback.
        call = list(self.keys) if spec.has_predict or spec.whole_groups or spec.order_by else []
        if not spec.whole_groups:
            call += map(pa.array, self.columns.misfits.values())
        if not call and not spec.order_by:
            return self._by_entry(rows, len(rows))[:2]
        call = [column.take(rows) for column in (pa.array(self.entries), *call)]
        ordering = [
            sortable(self._ordering(column), column.name, i == 0).take(rows)
            for i, column in enumerate(spec.order_by)
        ]
        order = keyed.sort_order(call + ordering)
        changed = keyed.changes([column.take(order) for column in call], len(rows))
        return rows[order], np.flatnonzero(np.r_[True, changed, True])

    def _ordering(self, column: Column) -> Any:
        given = self.given[column.name]
        if column.type == "instant":  # local time runs twice through the hour in which clocks go back
            return to_moments(given, column)
        values = restore(given, column)
        return values if column.categories is None else narrow(values, column, fits=True)

    @cached_property
    def _shown(self) -> list[str]:
        return names(parts_of(self.pack.spec.shown))

    @cached_property
    def _has_whole_numbers(self) -> bool:
        return any(column.is_whole for column in self.pack.spec.shown)

    def _stand_by_kernel(self, entry: int, span: slice) -> None:
        """With no model to ask, a doubtful answer stands and a refusal is final."""
        rows = self._sorted[span]
        if not (refused := np.flatnonzero(self.status[rows] == REFUSED)).size:
            return
        if self._lacks_method(entry):
            raise ScoringError(f"The model of group {self._name(rows)} gives no probabilities. Call predict.")
        if not self.cause:
            row = self._columns.frame(self._shown, span).iloc[refused[0]].to_dict()
            self.cause = (
                f"The model of group {self._name(rows)} cannot {self.method} the row "
                f"{row}: it does not take a missing, infinite, "
                "unseen or wrongly typed value there."
            )
        if not self.gives_nulls:
            raise ScoringError(f"{self.cause} {refusals.REMEDY}")
        self.refused[rows[refused]] = True

    def _lacks_method(self, entry: int) -> bool:
        """The kernel refuses every row when it is asked for probabilities that a model does not have."""
        return self.method == PROBA and model_loading.only_votes(self.pack, entry)

    def _run_model(self, entry: int, span: slice, is_compiled: bool) -> None:
        predictor, rows = model_loading.predictor(self.pack, entry), self._sorted[span]
        attempt = partial(self._attempt, entry, predictor)
        if not self.gives_nulls:
            attempt(span)
        elif self.pack.spec.whole_groups and not is_compiled:  # leaving a row out would change the others
            self.refused[rows] = self.refused[rows].any() or not attempt(span)
        else:
            self.refused[self._sorted[refusals.refused_positions(span, attempt)]] = True

    def _attempt(self, entry: int, predictor: Predictor, span: slice) -> bool:
        """Score these rows in one call. False if the model refuses them and that is to give nulls."""
        rows, answers = self._sorted[span], None
        try:
            answers = predictor(self._input(entry, predictor, span), self.method, self._is_named)
            answers = results.with_absent(answers, self.outputs, len(rows)) if self._is_named else answers
            self._store(answers, predictor.classes, rows)
        except Exception as error:
            is_refusal = answers is None and refusals.is_refusal(error) and not self._lacks_method(entry)
            if is_refusal and self.gives_nulls:
                self.cause = self.cause or f"Group {self._name(rows)}: {type(error).__name__}: {error!s:.300}"
                return False
            if isinstance(error, GroupsError):
                if is_refusal:
                    error.args = (f"{error} Or pass on_error='null' to give such rows a null.",)
                raise
            remedy = model_loading.version_changes(self.pack) or (refusals.REMEDY if is_refusal else "")
            raise ScoringError(
                f"The model of group {self._name(rows)} could not score its rows: {type(error).__name__}: "
                f"{error}\n{remedy}".strip()
            ) from error
        return True

    def _input(
        self, entry: int, predictor: Predictor, span: slice
    ) -> pd.DataFrame | np.ndarray | dict[str, Any]:
        widened = self.pack.widened(entry) if self._has_whole_numbers else []
        if (
            predictor.takes_matrix
            and not widened
            and (matrix := self._columns.matrix(self._shown)) is not None
        ):
            return matrix[:, span].copy().T
        if predictor.takes_columns:
            given = {name: values[span] for name, values in self._tensor_columns().items()}
            return given | self._columns.narrowed(given, span, ())
        return self._columns.frame(self._shown, span, widened)

    def _name(self, rows: np.ndarray) -> str:
        return keyed.describe(self.pack.spec.keys, self.keys, int(rows[0]))

    def _store(self, answers: dict[str, np.ndarray], model_classes: Sequence[Any], rows: np.ndarray) -> None:
        if len(answers) != len(self.outputs):
            raise ValueError(f"it gave the outputs {list(answers)}, and the pack has {names(self.outputs)}")
        classes = self.pack.cached("classes", self._class_positions) if self.pack.spec.classes else {}
        for output, values in zip(self.outputs, self.values, strict=True):
            answer = answers[output.name]
            if self.gives_labels:
                found, inverse = np.unique(answer, return_inverse=True)
                values[rows] = np.array([classes[label] for label in found.tolist()])[inverse]
            elif classes:
                values[rows] = 0
                values[rows[:, None], [classes[label] for label in model_classes]] = answer.reshape(
                    len(rows), -1
                )
            elif answer.shape[1:] != values.shape[1:]:
                raise ValueError(
                    f"it gave {answer[0].size} values a row, and the pack has {output.width or 1}"
                )
            else:
                values[rows] = answer
                if values.dtype.kind in "ib" and not np.array_equal(values[rows], answer):
                    raise ValueError(f"it gave {answer.dtype} values, and the pack has {output.type}")

    def _class_positions(self) -> tuple[dict[Any, int], int]:
        classes = self.pack.spec.classes
        return {label: i for i, label in enumerate(classes)}, 100 * len(classes)


def _is_compiled(pack: Pack, entry: int) -> bool:
    block = int(pack.block_of(entry))
    return bool(pack.bank(block).compiled[entry - pack.block_starts[block]])
