"""Counts, causes and the worst groups."""

import numpy as np
import pyarrow as pa
import pytest

from mlflow_spark_groups.report import render
from tests.report.tables import csv_rows, groups_table, summary


def test_counts_leave_out_fallbacks_and_failures_group_by_cause():
    table = groups_table(
        6,
        key0=[None, None, 1, 2, 3, 4],
        level=pa.array([0, 1, 1, 1, 1, 1], pa.int8()),
        status=["ok", "ok", "failed", "failed", "rejected", "ok"],
        error=[None, None, "ValueError: 1 sample", "ValueError: 22 sample", None, "MemoryError"],
        r2=[-9.0, 0.9, None, None, 0.1, 0.8],
    )
    files = render(table, ["store"], {"Target": "sales"})
    text = summary(files)
    assert "Target sales 5 groups 2 ok 1 rejected 2 failed 0.8 median r2 1 fallback models" in text
    assert "Failures by cause 2 ValueError: 1 sample 1, 2 1 MemoryError 4 In 1 of these a refit" in text
    assert [row["store"] for row in csv_rows(files)][:2] == ["(any)", ""]


@pytest.mark.parametrize(("metric", "pick"), [("r2", np.argmin), ("rmse", np.argmax)])
def test_the_worst_group_comes_first(metric, pick):
    table = groups_table(700, **({"r2": None} if metric == "rmse" else {}))
    worst = pick(table[f"metric:{metric}"].to_numpy())
    files = render(table, ["store"], {})
    assert f"Worst groups store status rows {metric} {worst} ok" in summary(files)
    assert str(worst) in [row["store"] for row in csv_rows(files)]


def test_a_pack_of_one_model_without_data():
    table = groups_table(1, key_count=0, rows=pa.nulls(1, pa.int64()), r2=None, rmse=None, mae=None)
    files = render(table, [], {})
    assert summary(files).startswith("One model")
    assert csv_rows(files) == [{"status": "ok"}]
