"""Both forms of the key index find what a dict finds."""

import datetime
import itertools

import numpy as np
import pyarrow as pa
import pytest

from mlflow_spark_groups.pack import index

pytestmark = pytest.mark.core
VALUES = {
    "int64": [-(2**63), -1, 0, 2**53, 2**53 + 1, 7, 2**63 - 1],
    "string": ["", "a", "A", "a\0", "a\0b", "é", "007", "7"],
    "date32": [datetime.date(year, 1, 1) for year in (1960, 1970, 2024, 2030)],
    "bool": [True, False],
}


def assert_finds_as_a_dict(kinds):
    everything = list(itertools.product(*([None, *VALUES[kind]] for kind in kinds)))
    known = [key for key in everything[::2] if key[0] != VALUES[kinds[0]][-1]]
    prefixes = list(dict.fromkeys(key[:depth] for key in known for depth in range(len(kinds) + 1)))

    def columns(keys):
        return [pa.array([(*key, None, None)[i] for key in keys], kind) for i, kind in enumerate(kinds)]

    names = ["level", *index.key_names(len(kinds))]
    table = pa.table([pa.array(map(len, prefixes), pa.int8()), *columns(prefixes)], names)
    found = index.KeyIndex(table, len(kinds)).match(columns(everything), len(everything))
    row_of = {prefix: row for row, prefix in enumerate(prefixes)}
    for depth, rows in enumerate(found):
        assert rows.tolist() == [row_of.get(key[:depth], -1) for key in everything]


@pytest.mark.parametrize("sorted_from", [1, 1000])
@pytest.mark.parametrize("kinds", [["int64"], ["string"], ["string", "int64"], ["date32", "bool"]], ids=str)
def test_keys_and_prefixes_are_found(kinds, sorted_from, monkeypatch):
    monkeypatch.setattr(index, "SORTED_FROM", sorted_from)
    monkeypatch.setattr(index, "_PIECE", 3)
    assert_finds_as_a_dict(kinds)


def test_texts_with_one_hash_stay_apart(monkeypatch):
    monkeypatch.setattr(index, "SORTED_FROM", 1)
    monkeypatch.setattr("pandas.util.hash_array", lambda texts, categorize: np.array(list(map(len, texts))))
    assert_finds_as_a_dict(["string"])
