"""The rows that the page and the CSV list, and how large the files get."""

import io
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from mlflow_spark_groups.report import render
from mlflow_spark_groups.report.listing import every_row
from mlflow_spark_groups.report.spreadsheet import write_csv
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
    assert next(iter(rows[0])) == "note"
    assert {row["status"] for row in rows} == {"failed"}
    assert "50,000 of the 100,000 failures" in summary(files)


def test_failures_come_before_healthy_groups_and_a_rare_cause_is_never_cut():
    count = 60_000
    errors = ["Common " * 70] * 39_999 + ["Rare"] + [None] * 20_000
    files = render(groups_table(count, status=["failed"] * 40_000 + ["ok"] * 20_000, error=errors), ["k"], {})
    assert "of 60,000 rows: every failure" in summary(files)
    assert [row["error"] for row in csv_rows(files)].count("Rare") == 1


def test_a_cut_list_has_the_worst_groups_of_each_size():
    table = groups_table(20_000)
    listed = {int(row["k"]) for row in csv_rows(render(table, ["k"], {}))}
    for size in (1, 100, 1000):
        r2 = np.where(table["rows"].to_numpy() >= size, table["metric:r2"], np.inf)
        assert set(np.argsort(r2)[:20]) <= listed


@pytest.mark.parametrize("key", ["007", "1e3", "1.50", "TRUE", "2024-01-31T05:00Z"])
def test_a_key_that_the_preview_would_retype_is_spelt_out_first(key):
    (row,) = csv_rows(render(groups_table(1, key_count=2, key0=[key]), ["store", "group"], {}))
    assert next(iter(row.items())) == ("group_", f"store={key}, group=0")
    assert "group" not in csv_rows(render(groups_table(2, key0=["7", "a"]), ["store"], {}))[0]


def test_the_whole_table_can_be_written_as_csv():
    table = groups_table(1).append_column("parents", pa.array([[1, 2]]))
    write_csv(every_row(table, ["store"]), sink := io.BytesIO())
    assert sink.getvalue().startswith(b'"store","level"')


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
