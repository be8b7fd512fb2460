"""Seeded data, and the comparison of a compiled model with the library's own method."""

import pickle
import warnings
from collections.abc import Iterator
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from mlflow_spark_groups.compiled import kernels
from mlflow_spark_groups.compiled.input_matrix import REFUSED, read_columns
from mlflow_spark_groups.compiled.layout import flatten, unflatten
from mlflow_spark_groups.compiled.program import NotCompilable, Trees
from mlflow_spark_groups.compiled.program_bank import Bank
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.frameworks.verification import disagreement

MARKS = [pytest.mark.core, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")]
NUMBERS = ["a", "b", "c", "d"]
# The dtypes of a, b, c and d. The last two hold small whole numbers, and d only 0 and 1.
DTYPES = [
    ("float32", "float32", "float32", "float32"),
    ("float32", "float32", "int8", "bool"),
    ("float32", "float64", "int16", "uint8"),
    ("float32", "float32", "int32", "int64"),
    ("int8", "int16", "uint8", "int8"),
    ("int64", "int64", "int64", "int64"),
    ("Float32", "float32", "float32", "float32"),
    ("float32", "float32", "Int8", "boolean"),
    ("Float64", "float64", "Int64", "bool"),
]


def numbers(seed, rows=120, holes=0.0):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=rows), rng.normal(20, 7, rows)
    frame = pd.DataFrame({"a": a, "b": b, "c": rng.integers(0, 6, rows), "d": rng.integers(0, 2, rows)})
    return frame.astype(float).mask(rng.random(frame.shape) < [holes, 0, holes, 0])


def mixed(seed, rows=160, holes=0.0, unseen=False):
    """Numbers and two text columns, with rare values."""
    rng, frame = np.random.default_rng(seed), numbers(seed, rows, holes)
    pools = {"city": ["Oslo", "oslo", "Zürich", "", "東京", "Os"], "size": ["s", "m", "l", "xl", "xs", "xxl"]}
    for name, pool in pools.items():
        values = rng.choice(pool, rows, p=[0.3, 0.25, 0.2, 0.17, 0.04, 0.04]).astype(object)
        values[:6] = pool
        if unseen:
            values[rng.random(rows) < 0.1] = "Osl"
        frame[name] = pd.Series(values).mask(rng.random(rows) < holes)
    if unseen:
        frame.loc[rng.random(rows) < 0.1, "c"] = 77
    return frame


def target(frame, kind="number"):
    y = frame["a"].fillna(2) * 2 + frame["b"] / 5 + frame["c"].astype(float).fillna(1) % 2 * 3 - frame["d"]
    if "city" in frame:
        y += 3 * (frame["city"] == "oslo") - 2 * frame["size"].isin(["m", "xl"]) + frame["size"].isna()
    y = y.to_numpy(float) + np.random.default_rng(0).normal(size=len(y))
    thirds = np.digitize(y, np.quantile(y, [0.3, 0.7]))
    return {
        "number": y,
        "positive": np.exp(y / 5),
        "share": 1 / (1 + np.exp(y.mean() - y)),
        "several": np.column_stack([y, y * y]),
        "bool": y > np.median(y),
        "two": (y > np.quantile(y, 0.4)).astype(int),
        "three": thirds,
        "text": np.array(["low", "mid", "high"])[thirds],
        "one": np.full(len(y), 7),
    }[kind]


def typed(frame, dtypes):
    return frame.astype(dict(zip(NUMBERS, dtypes, strict=True)))


def awkward(frame):
    """Rows that each have one extreme number."""
    values = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-35, 2.5, -0.5, -3, 1e9, 1e39]
    rows = frame.iloc[np.arange(len(values) * len(NUMBERS)) % len(frame)].reset_index(drop=True)
    for i, name in enumerate(NUMBERS):
        if rows[name].dtype == float:
            rows.loc[i * len(values) : (i + 1) * len(values) - 1, name] = values
    return rows


def on_thresholds(model, frame):
    """Rows with a value on a threshold or next to it, for a model that reads the columns as they are."""
    trees = entries.compile_model(model, list(frame)).head.terms
    assert isinstance(trees, Trees)
    splits = np.flatnonzero((trees.feature >= 0) & (np.abs(trees.threshold) < 1e30))[:80]
    exact = trees.threshold[splits].astype(float)
    single = exact.astype(np.float32)
    near = [np.nextafter(at, at.dtype.type(to)) for at in (exact, single) for to in (-np.inf, np.inf)]
    values = np.tile(np.concatenate([exact, single, *near]), 3)
    cells = frame.to_numpy()[np.random.default_rng(0).integers(len(frame), size=len(values))]
    cells[np.arange(len(values)), np.resize(trees.feature[splits], len(values))] = values
    return pd.DataFrame(cells, columns=frame.columns)


def inputs_of(rows):
    columns = [
        rows[name].to_numpy() if isinstance(rows[name].dtype, np.dtype) else rows[name].array for name in rows
    ]
    return read_columns(columns, len(rows))


def uncompiled():
    """Within this, the kernels run as they do for a small job."""
    return mock.patch.object(kernels, "for_work", return_value=kernels.UNCOMPILED)


def assert_every_way_agrees(bank, rows, width, method):
    """Uncompiled or compiled, and with few rows or many, which walk trees in different ways."""
    sample = rows.iloc[:: len(rows) // 20 + 1]
    for count in (len(sample), 5):
        found, status = run_bank(bank, sample[:count], width, method)
        with uncompiled():
            expected, expected_status = run_bank(bank, sample[:count], width, method)
        assert status.tolist() == expected_status.tolist()
        np.testing.assert_allclose(found[status == 0], expected[status == 0], rtol=1e-12, atol=1e-14)


def run_bank(bank, rows, width, method=0):
    out, status = np.empty((len(rows), width)), np.zeros(len(rows), np.int8)
    whole = (np.arange(len(rows)), np.array([0, len(rows)]), np.zeros(1, np.int64))
    bank.score(inputs_of(rows), *whole, method, out, status)
    return out, status


def reason(model, frame):
    with pytest.raises(NotCompilable) as raised:
        entries.compile_model(model, list(frame))
    return str(raised.value)


class Compiled:
    """A model after the trip through a shard's row, which is checked to lose nothing."""

    def __init__(self, model, frame, tolerance=1e-9, own=None):
        self.model, self.tolerance = model, tolerance
        self.own = own or (lambda rows, method: getattr(model, method)(rows))
        entry = entries.encode(model, list(frame), set())
        assert entry.not_compiled is None
        assert disagreement(model, entry, list(frame), frame) is None
        table = entries.to_table([entry])
        program = unflatten(entry.flat, entry.classes)
        assert_same(flatten(program), entry.flat)
        assert_same(entries.decode(entries.from_table(table, 0)), model)
        self.classes, self.width = entry.classes, len(program.head.base)
        self.bank = Bank(table, frame.shape[1], self.classes, self.width)
        with uncompiled():
            assert_same(Bank(table, frame.shape[1], self.classes, self.width).arrays, self.bank.arrays)

    def check(self, rows, *, answered=0.9, steps_aside=False):
        """Answers are the model's own; so are refusals, unless the program may step aside."""
        has_proba = self.classes and hasattr(self.model, "predict_proba")
        for method in ("predict", "predict_proba") if has_proba else ("predict",):
            proba = method == "predict_proba"
            width = (len(self.classes) if proba else 1) if self.classes else self.width
            out, status = run_bank(self.bank, rows, width, proba)
            assert_every_way_agrees(self.bank, rows, width, proba)
            assert (status == 0).sum() >= answered * len(rows)
            if (status != REFUSED).any():
                self._compare(
                    out[status != REFUSED], rows[status != REFUSED], status[status != REFUSED], method
                )
        refused = np.flatnonzero(status == REFUSED)
        for row in () if steps_aside else refused[:: len(refused) // 3 + 1]:
            with pytest.raises(ValueError):
                self.own(rows.iloc[[row]], "predict")

    def _compare(self, out, rows, status, method):
        with warnings.catch_warnings(action="ignore"):
            expected = np.asarray(self.own(rows, method)).reshape(out.shape)[status == 0]
        out = out[status == 0]
        if self.classes and method == "predict":
            assert np.array(self.classes)[out.astype(int)].tolist() == expected.tolist()
        elif len(out):
            # The median keeps one extreme row from widening the tolerance of the rest.
            scale = 1 if self.classes else np.median(np.abs(expected[np.isfinite(expected)]))
            np.testing.assert_allclose(out, expected, rtol=self.tolerance, atol=self.tolerance * scale)

    def check_shapes(self, rows):
        assert run_bank(self.bank, rows[:0], self.width)[0].shape == (0, self.width)
        self.check(rows[:1], answered=0)
        self.check(rows)


def assert_same(left, right, path="model"):
    """Equal in type and in every attribute, however deep."""
    assert type(left) is type(right), path
    if isinstance(left, np.ndarray) and left.dtype.names:
        assert left.dtype == right.dtype, path
        for name in left.dtype.names:
            assert_same(left[name], right[name], f"{path}[{name}]")
    elif isinstance(left, np.ndarray | np.generic) and left.dtype != object:
        assert (left.dtype, left.shape, left.tobytes()) == (right.dtype, right.shape, right.tobytes()), path
    elif isinstance(left, np.ndarray):
        assert_same(left.tolist(), right.tolist(), path)
    elif isinstance(left, dict):
        assert left.keys() == right.keys(), path
        for key in left:
            assert_same(left[key], right[key], f"{path}.{key}")
    elif isinstance(left, list | tuple):
        assert len(left) == len(right), path
        for i in range(len(left)):
            assert_same(left[i], right[i], f"{path}[{i}]")
    elif isinstance(left, float):
        assert left == right or (left != left and right != right), path
    elif left is not right:
        if isinstance(left, str | bytes | bytearray | int | slice | set | np.dtype):
            assert left == right, path
        else:
            assert_same(_state(left), _state(right), path)


def _state(thing):
    if type(thing).__name__ == "Booster":  # a library may write a model anew once it has loaded it
        thing = pickle.loads(pickle.dumps(thing))
    return [list(part) if isinstance(part, Iterator) else part for part in thing.__reduce_ex__(4)[1:]]
