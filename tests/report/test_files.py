"""What the two files hold, and how large they get."""

import csv
import io
import re
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_spark_groups.report import render
from tests.report.tables import groups_table


def csv_rows(files):
    return list(csv.DictReader(io.StringIO(files["groups.csv"].decode(), newline="")))


def summary(files):
    """The page's words before its table, as one line."""
    html = files["report.html"].decode().partition("<body>")[2].partition("<noscript>")[0]
    return " ".join(re.sub(r"<[^>]*>", " ", html).split())


def test_a_small_pack_is_listed_whole_and_in_key_order():
    table = groups_table(300)
    rows = csv_rows(render(table, ["store"], {}))
    assert [int(row["store"]) for row in rows] == list(range(300))
    np.testing.assert_allclose([float(row["rmse"]) for row in rows], table["metric:rmse"], rtol=5e-4)
    assert "note" not in rows[0]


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


def test_two_thousand_groups_take_little_room():
    assert sum(map(len, render(groups_table(2000), ["store"], {}).values())) < 120_000


def test_a_million_groups_stay_small_and_say_what_is_left_out():
    count = 1_000_000
    failed = np.arange(count) % 10 == 0
    table = groups_table(
        count, status=np.where(failed, "failed", "ok"), error=pa.array(np.full(count, "Bad"), mask=~failed)
    )
    files = render(table, ["store"], {})
    rows = csv_rows(files)
    assert sum(map(len, files.values())) < 5_000_000
    assert "1,000,000 groups 900,000 ok 0 rejected 100,000 failed" in summary(files)
    assert "lists 50,000 of 1,000,000 rows" in summary(files)
    assert rows[0]["note"].startswith("Only 500 of 1,000,000 rows")
    assert sum(row["status"] == "ok" for row in rows) == 250


def test_long_text_that_does_not_compress_stays_within_the_bound():
    letters = np.random.default_rng(0).integers(33, 127, (12_000, 400), dtype="uint8")
    noise = [row.tobytes().decode() for row in letters]
    files = render(groups_table(len(noise), key0=noise, params=noise[::-1]), ["store"], {})
    assert sum(map(len, files.values())) < 5_000_000
    assert "of 12,000 rows" in summary(files)


@pytest.mark.parametrize(
    ("key", "text"),
    [
        (2**53 + 1, "9007199254740993"),
        (-7, "-7"),
        ("007", "007"),
        (True, "true"),
        (date(2024, 1, 31), "2024-01-31"),
        (datetime(2024, 1, 31, 5, tzinfo=UTC), "2024-01-31 05:00:00.000000Z"),
        (Decimal("1.50"), "1.50"),
        ("=1+1", "'=1+1"),
        (" @SUM(A1)", "' @SUM(A1)"),
        ("-2+3", "'-2+3"),
    ],
)
def test_keys_keep_their_spelling_and_never_run_as_formulas(key, text):
    assert csv_rows(render(groups_table(1, key0=[key]), ["k"], {}))[0]["k"] == text


def test_key_names_may_be_anything():
    (row,) = csv_rows(render(groups_table(1, key_count=2), ["status", "=cmd"], {}))
    assert (row["status (key)"], row["'=cmd"], row["status"]) == ("0", "0", "ok")


def test_a_pack_of_one_model_without_data():
    table = groups_table(1, key_count=0, rows=pa.nulls(1, pa.int64()), r2=None, rmse=None, mae=None)
    files = render(table, [], {})
    assert summary(files).startswith("One model")
    assert csv_rows(files) == [{"status": "ok"}]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(st.lists(st.tuples(st.none() | st.floats(), st.integers(0, 10**10)), max_size=12))
def test_any_scores_give_finite_charts(groups):
    scores = pa.array([score for score, _ in groups], pa.float64())
    rows = pa.array([rows for _, rows in groups], pa.int64())
    page = render(groups_table(len(groups), r2=scores, rows=rows), ["k"], {})["report.html"].decode()
    charts = re.findall("<svg.*?</svg>", page)
    assert bool(charts) == (np.isfinite(scores.to_numpy(zero_copy_only=False)).sum() > 1)
    assert not re.search("nan|inf", "".join(charts))
