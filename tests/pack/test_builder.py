"""Records take little room, in a task's result and on the driver."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.pack import groups_table, shards
from mlflow_spark_groups.pack.builder import PackBuilder
from mlflow_spark_groups.storage.store import Store

pytestmark = pytest.mark.core
KEYS = [Column("k", "int64")]


def records_of(keys):
    status, scores = np.where(keys % 7, "ok", "failed"), {"metric:rmse": keys / 3}
    return groups_table.records(
        KEYS, [pa.array(keys)], len(keys), status=status, rows=10, origin="fitted", **scores
    )


def filled(store, keys):
    builder = PackBuilder(store.put, scoring_only=False)
    for part in np.array_split(keys, 5):
        empty = {"code": pa.list_(pa.int32()), "numbers": pa.list_(pa.float64())}
        entries = {name: pa.array([[]] * len(part), kind) for name, kind in empty.items()}
        builder.add(pa.table(entries | {"model": [b"%9d" % key for key in part]}), records_of(part))
    return builder


def test_shed_records_come_back_from_their_files(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK", 1000)
    monkeypatch.setattr(shards, "MOST_BLOCKS", 10)
    store, tables = Store(str(tmp_path)), []
    tasks = [
        *np.split(np.random.default_rng(0).permutation(20_000), 2),
        np.arange(3000, 3005) * 7,
    ]  # the last fails
    for sheds in (False, True):
        driver = PackBuilder(store.put, scoring_only=False).close()
        for keys in tasks:
            sent = pickle.dumps(filled(store, keys).close(sheds))
            assert len(sent) < 10_000 or not sheds
            driver.join(pickle.loads(sent))
        driver.read_records(store)
        tables.append(groups_table.in_order(groups_table.join(driver.records), KEYS))
    assert tables[1].equals(tables[0]) and len(tables[0]) == 20_005 and len(driver.shards) > 8


def test_columns_of_one_value_take_next_to_no_memory():
    table = records_of(np.random.default_rng(0).permutation(10_001))
    varying = table.select(["key0", "status", "metric:rmse"]).nbytes
    for lean, plain in (
        (groups_table.compact(table), table),
        (groups_table.in_order(table, KEYS), table.sort_by("key0")),
    ):
        assert lean.equals(plain) and lean.get_total_buffer_size() < 1.1 * varying
