"""Banks of several programs, and of damaged ones."""

from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
from scipy.special import expit
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from mlflow_spark_groups.compiled.input_matrix import REFUSED, read_columns
from mlflow_spark_groups.compiled.program import Builder, Head, Link, Method, Op
from mlflow_spark_groups.compiled.program_bank import Bank, run
from mlflow_spark_groups.errors import DamagedPackError
from mlflow_spark_groups.frameworks import entries
from tests.compiled import oracle

pytestmark = oracle.MARKS
CLASSES = ["high", "low", "mid"]
ROWS = oracle.mixed(0, rows=40, unseen=True)


@cache
def models():
    """Classifiers that use every part of the format, and that saw different classes."""
    train = oracle.mixed(1)
    y = oracle.target(train, "text")
    joiner = (OneHotEncoder(handle_unknown="ignore"), ["city", "size", "c"]), (StandardScaler(), ["a", "b"])
    heads = [
        (LogisticRegression(), y != ""),
        (LogisticRegression(), y != "low"),
        (RandomForestClassifier(2, max_depth=3, random_state=0), y != "high"),
        (RandomForestClassifier(2, random_state=0), y == "mid"),
        (KNeighborsClassifier(), y != ""),
    ]
    fitted = [
        make_pipeline(make_column_transformer(*joiner), head).fit(train[own], y[own]) for head, own in heads
    ]
    boosted = HistGradientBoostingClassifier(
        max_iter=2, max_leaf_nodes=5, categorical_features=["city", "size", "c"]
    )
    return [*fitted, boosted.fit(train, y)]


def test_each_row_gets_its_own_program_and_classes():
    table = entries.to_table([entries.encode(model, list(ROWS), set()) for model in models()])
    bank, slots = Bank(table, ROWS.shape[1], CLASSES), np.array([5, 3, 4, 0, 2, 1])
    order = np.random.default_rng(0).permutation(len(ROWS))
    starts = np.array([0, 9, 12, 15, 25, 26, 40])
    out, status = np.empty((len(ROWS), len(CLASSES))), np.zeros(len(ROWS), np.int8)
    bank.score(oracle.inputs_of(ROWS), order, starts, slots, True, out, status)
    for slot, rows in zip(slots, np.split(order, starts[1:-1]), strict=True):
        model, expected = models()[slot], np.zeros((len(rows), len(CLASSES)))
        assert (status[rows] == (0 if bank.compiled[slot] else REFUSED)).all()
        if bank.compiled[slot]:
            expected[:, np.searchsorted(CLASSES, model.classes_)] = model.predict_proba(ROWS.iloc[rows])
            np.testing.assert_allclose(out[rows], expected, rtol=0, atol=1e-9)
    assert bank.compiled.tolist() == [True, True, True, True, False, True]


def test_more_rows_than_one_tile_holds():
    oracle.Compiled(models()[-1], ROWS).check(oracle.mixed(2, rows=5000, holes=0.1), answered=0.99)


def damage(flat, rng):
    code, numbers = flat.code.copy(), flat.numbers.copy()
    for _ in range(rng.integers(1, 3)):
        at = rng.integers(len(code) if rng.random() < 0.8 else min(len(code), 24))
        how = rng.integers(6)
        if how < 2:
            code[at] = np.int32(np.clip(int(code[at]) + rng.integers(-3, 4), -(2**31), 2**31 - 1))
        elif how < 4:
            code[at] = rng.choice([-1, 0, 1, 2, 11, 12, 1000, 2**30, 2**31 - 1, -(2**31)])
        elif how == 4:
            numbers[rng.integers(len(numbers), size=4)] = rng.choice(
                [np.nan, np.inf, -1, 0, 0.5, 3, 1e9, 1e300]
            )
    cut = rng.integers(12)
    return flat._replace(
        code=code[: rng.integers(1, len(code))] if cut == 0 else code,
        numbers=numbers[: rng.integers(len(numbers))] if cut == 1 else numbers,
        words=flat.words[:-1] if cut == 2 else flat.words,
    )


def _bank_or_none(table):
    try:
        return Bank(table, ROWS.shape[1], CLASSES)
    except DamagedPackError:
        return None


@pytest.mark.parametrize("slot", [0, 1, 2, 3, 5])
def test_a_damaged_program_is_refused_or_harmless(slot):
    entry = entries.encode(models()[slot], list(ROWS), set())
    rng = np.random.default_rng(slot)
    inputs, outcomes = oracle.inputs_of(ROWS), set()
    whole = (np.arange(len(ROWS)), np.array([0, len(ROWS)]), np.zeros(1, np.int64))
    for trial in range(500):
        table = entries.to_table([entry._replace(flat=damage(entry.flat, rng))])
        with oracle.uncompiled():
            also = _bank_or_none(table)
        bank = _bank_or_none(table)
        assert (bank is None) == (also is None)
        if bank is None:
            outcomes.add("refused")
            continue
        oracle.assert_same(bank.arrays, also.arrays)
        for proba in (False, True):
            out = np.zeros((len(ROWS), len(CLASSES) if proba else 1))
            status = np.zeros(len(ROWS), np.int8)
            with oracle.uncompiled() if trial % 20 == 0 else nullcontext():
                also.score(inputs, *whole, proba, out, status)
            assert proba or np.isin(out, range(len(CLASSES))).all()
        outcomes.add("scored")
    assert outcomes == {"refused", "scored"}


@pytest.mark.parametrize(("op", "own", "floor"), [(Op.TANH, np.tanh, 0), (Op.SIGMOID, expit, 1e-15)])
def test_activations_from_tiny_values_to_huge(op, own, floor):
    sizes = np.r_[0, np.logspace(-200, 200, 400), np.linspace(0, 45, 2000), np.inf, np.nan]
    x, builder = np.r_[sizes, -sizes], Builder(1)
    program = builder.finish(Head(builder.add(op, [0]), np.zeros(1), np.zeros((1, 0)), Link.SOURCES))
    found, _ = run(program, read_columns([x], len(x)), Method.TRANSFORM, Bank.of(program))
    np.testing.assert_allclose(found[:, 0], own(x), rtol=2e-15, atol=floor)


@pytest.mark.parametrize(
    "model", [MLPRegressor(hidden_layer_sizes=3, max_iter=1), KMeans(2), StandardScaler()]
)
def test_other_damaged_programs_are_refused_or_harmless(model):
    rows, rng, refused = oracle.numbers(0, rows=6), np.random.default_rng(0), 0
    entry = entries.encode(model.fit(rows, rows.a), list(rows), set())
    for _ in range(200):
        try:
            bank = Bank(entries.to_table([entry._replace(flat=damage(entry.flat, rng))]), 4, [])
        except DamagedPackError:
            refused += 1
            continue
        for method in Method:
            oracle.run_bank(bank, rows, 1, method)
    assert 0 < refused < 200
