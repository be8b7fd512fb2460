"""The rows that the page and the CSV list, and how large the files get."""

from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from mlflow_spark_groups.report import render
from tests.report.tables import csv_rows, groups_table, summary


def test_a_small_pack_is_listed_whole_and_in_key_order():
    table = groups_table(300)
    rows = csv_rows(render(table, ["store"], {}))
    assert [int(row["store"]) for row in rows] == list(range(300))
    np.testing.assert_allclose([float(row["rmse"]) for row in rows], table["metric:rmse"], rtol=5e-4)
    assert "note" not in rows[0]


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
