"""Small files that would take a great deal of memory are refused, and files within the limits are read."""

import os
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlflow_spark_groups.cli import files, limits
from mlflow_spark_groups.cli.options import CsvFormat
from mlflow_spark_groups.errors import InputError


@pytest.fixture(autouse=True)
def two_megabytes(monkeypatch):
    monkeypatch.setenv("MLFLOW_SPARK_GROUPS_INPUT_MB", "2")


def read(path):
    return files.read_sheet(str(path), ["store"], CsvFormat()).table


def write_csv(path, text):
    with pa.output_stream(path) as file:  # compresses as the name says
        file.write(text.encode())
    return path


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.csv.zst"])
@pytest.mark.parametrize(
    ("row", "count", "reason"),
    [
        ("1,2\n", 40_000, "at least 40,001 rows, and the limit is 32,768"),
        ("1,2\r", 40_000, "at least 40,001 rows, and the limit is 32,768"),
        (f"1,{'x' * 1000}\n", 3000, "at least 3 MB in memory, and the limit is 2 MB"),
        (f"1{',' * 99}\n", 4000, "at least 4 MB in memory, and the limit is 2 MB"),
    ],
    ids=["rows", "rows that end in CR", "text", "cells"],
)
def test_a_large_csv_is_refused_before_it_is_read(tmp_path, monkeypatch, name, row, count, reason):
    monkeypatch.delattr(files, "_decode")
    with pytest.raises(InputError, match=f"{name} .*{reason}.*--spark.*INPUT_MB"):
        read(write_csv(tmp_path / name, "store,x" + row[-1] + row * count))


def test_raising_the_limit_lets_a_file_in(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_SPARK_GROUPS_INPUT_MB", "3")
    assert len(read(write_csv(tmp_path / "a.csv.gz", "store,x\r\n" + "1,2\r\n" * 40_000))) == 40_000


def test_a_pipe_is_measured_and_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["store,x\n1,2\n"], daemon=True).start()
    assert read(pipe).to_pylist() == [{"store": "1", "x": "2"}]


def test_too_many_columns_and_too_long_a_line_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="a.csv has 60,002 columns, and the limit is 50,000"):
        read(write_csv(tmp_path / "a.csv", "store,x" + "," * 60_000 + "\n1,2\n"))
    with pytest.raises(InputError, match="Line 3 of .* has 60,002 columns"):
        read(write_csv(tmp_path / "a.csv", "store,x\n1,2\n1,2" + "," * 60_000 + "\n"))
    monkeypatch.delenv("MLFLOW_SPARK_GROUPS_INPUT_MB")
    with pytest.raises(InputError, match="Line 2 of .* longer than the limit of 16 MB"):
        read(write_csv(tmp_path / "a.csv.gz", "store,x\n" + "," * 20_000_000))
    monkeypatch.setattr(limits, "MOST_COLUMNS", 2)
    pq.write_table(pa.table({"store": [1], "x": [2], "y": [3]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="a.parquet has 3 columns, and the limit is 2"):
        read(tmp_path / "a.parquet")


TEXT = "x" * 5000


@pytest.mark.parametrize(
    ("value", "count", "reason"),
    [
        (1, 40_000, "at least 40,000 rows"),
        ([0.0] * 1000, 500, "at least 4 MB"),
        (TEXT, 1000, "at least 5 MB"),
        ([TEXT] * 10, 100, "at least 5 MB"),
        ({"note": TEXT, "n": 1}, 1000, "at least 5 MB"),
    ],
    ids=["rows", "lists", "repeated text", "text in lists", "text in structs"],
)
def test_a_small_parquet_file_of_much_data_is_refused(tmp_path, value, count, reason):
    pq.write_table(pa.table({"store": [1] * count, "x": [value] * count}), path := tmp_path / "a.parquet")
    assert path.stat().st_size < 10_000
    with pytest.raises(InputError, match=f"a.parquet .*{reason}.*INPUT_MB"):
        read(path)


def test_one_long_text_does_not_count_for_every_row(tmp_path):
    notes = [TEXT, None, *["short"] * 1998]
    table = pa.table(
        {
            "store": np.arange(2000),
            "note": notes,
            "category": pa.array(notes).dictionary_encode(),
            "large": pa.array(notes, pa.large_string()),
            "map": pa.array([[("key", note)] for note in notes], pa.map_(pa.string(), pa.string())),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1500)
    assert read(tmp_path / "a.parquet").to_pylist() == table.to_pylist()


def test_a_folder_counts_as_a_whole(tmp_path):
    for part in range(2):
        pq.write_table(pa.table({"store": [part] * 20_000}), tmp_path / f"{part}.parquet")
    assert len(read(tmp_path / "0.parquet")) == 20_000
    with pytest.raises(InputError, match="at least 40,000 rows"):
        read(tmp_path)
