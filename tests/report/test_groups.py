"""Counts, causes and the worst groups."""

import numpy as np
import pyarrow as pa
import pytest

from mlflow_spark_groups.evaluation.metrics import REGRESSION, measure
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
    assert (
        "Failures by cause 2 ValueError: # sample 1 : ValueError: 1 sample 2 : ValueError: 22 sample" in text
    )
    assert "1 have a model despite the error" in text
    assert [row["store"] for row in csv_rows(files)][:2] == ["(any)", ""]


def test_a_cause_keeps_only_the_numbers_that_all_its_groups_share():
    errors = [f"Need 5 rows of x1, not {n}, at {n / 7 - 1}" for n in range(25_000)]
    errors[-1] = errors[-1].replace("Need 5", "Need 6")
    assert "24,999 Need 5 rows of x1, not #, at # " in summary(
        render(groups_table(24_999, error=errors[:-1]), ["k"], {})
    )
    assert "25,000 Need # rows of x1, not #, at # " in summary(
        render(groups_table(25_000, error=errors), ["k"], {})
    )


@pytest.mark.parametrize(
    ("select", "what", "row_loss"),
    [
        ("", "squared error", lambda y, p: (y - p) ** 2),
        ("mae", "absolute error", lambda y, p: abs(y - p)),
        ("accuracy", "wrong labels", lambda y, p: y != p),
    ],
)
def test_a_share_is_the_groups_part_of_the_loss_over_all_held_out_rows(select, what, row_loss):
    rng = np.random.default_rng(0)
    sizes = rng.integers(2, 60, 40)
    y, p = rng.integers(0, 4, (2, sizes.sum()))
    scores = dict.fromkeys(REGRESSION) | measure(y, p, select == "accuracy", sizes)
    files = render(groups_table(40, test_rows=sizes, **scores), ["k"], {}, select)
    expected = np.bincount(np.repeat(range(40), sizes), row_loss(y, p)) / row_loss(y, p).sum()
    np.testing.assert_allclose([float(row["error_share"]) for row in csv_rows(files)], expected, rtol=5e-4)
    assert f"error share {select or 'r2'} {expected.argmax()} ok" in summary(files)
    assert f"have {np.sort(expected)[-8:].sum():.1%} of the {what} on held-out rows" in summary(files)


def test_shares_are_of_the_blend_and_older_records_count_by_their_size():
    table = groups_table(
        3, rows=[100, 100, 200], test_rows=[10, 10, None], mae=[9.0, 9.0, 1.0], pooled_mae=[1.0, 2.0, None]
    )
    assert [row["error_share"] for row in csv_rows(render(table, ["k"], {}, "mae"))] == ["0.2", "0.4", "0.4"]


@pytest.mark.parametrize(
    ("metric", "worst", "good"), [("f1", 2, "Higher"), ("cost", 1, "Lower"), ("bias", 2, "Closer to zero")]
)
def test_without_shares_the_worst_score_comes_first(metric, worst, good):
    table = groups_table(3, **dict.fromkeys(REGRESSION), **{metric: [0.1, 0.5, -0.9]})
    text = summary(render(table, ["store"], {}))
    assert f"Worst groups store status rows {metric} {worst} ok" in text
    assert f"{good} is better" in text


def test_a_pack_of_one_model_without_data():
    table = groups_table(1, key_count=0, rows=pa.nulls(1, pa.int64()), r2=None, rmse=None, mae=None)
    files = render(table, [], {})
    assert summary(files).startswith("One model")
    assert csv_rows(files) == [{"status": "ok"}]
