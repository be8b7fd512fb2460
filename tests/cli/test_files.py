"""Files as people and spreadsheets save them: the clean file's result, or a message that names the cause."""

import csv
import gzip
import io
from datetime import UTC, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_spark_groups.cli.files import read_sheet
from mlflow_spark_groups.cli.options import CsvFormat
from mlflow_spark_groups.errors import InputError

CLEAN = "store,price\n007,1250.5\n#1,2\nNA,\n"
ROWS = {"store": ["007", "#1", "NA"], "price": [1250.5, 2, None]}


def read(folder, content, name="sales.csv", **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    sheet = read_sheet(str(folder / name), ["store", "price"], CsvFormat(**options))
    sheet.refuse_totals()
    return sheet.typed({"store": sheet.key, "price": sheet.number}).to_pydict()


SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "mixed line endings": 'store,price\r\n007,1250.5\n"#1",2\rNA,\r\n',
    "spaces around quotes": 'store, "price"\n "007" , "1250.5"\n#1,2\nNA, ""\n',
    "bars": CLEAN.replace(",", "|"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1250.5", '"1250,5"'),
    "capitals": CLEAN.replace("store,price", "STORE,Price"),
    "title": "Sales\n\n" + CLEAN,
    "padded title": "Sales,\n,\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank lines": CLEAN.replace("\n#", "\n\n  \n,\n#") + "\n,\n",
    "spaces": CLEAN.replace(",", ", "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "row index": ",store,price\n0,007,1250.5\n1,#1,2\n2,NA,\n",
    "missing as a word": CLEAN.replace("NA,", "NA,#N/A"),
    "all at once": "\ufeffSales;\r\n;\r\n"
    + CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n\r\n"),
}


def read_parts(folder, *parts):
    for number, part in enumerate(parts):
        pq.write_table(pa.table(part), folder / f"{number}.parquet")
    return read_sheet(str(folder), ["x"], CsvFormat()).table


@pytest.mark.parametrize("variant", SAME)
def test_same_rows(tmp_path, variant):
    assert read(tmp_path, SAME[variant]) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("store,Price,PRICE\n7,1,2\n", "no column 'price'. Its columns are 'store', 'Price', 'PRICE'"),
        ("store,price,price\n7,1,2\n", "more than one column named 'price'"),
        ("store,price,n\n7,1,2\n8,3\n9,1,2\n", "Data row 2 .* has 2 cells"),
        ("store,price,\n7,1,\n8,1,5\n", "Data row 2 .* has 3 cells"),
        ("store,price\n7,1\n8,1,5\n9,2,5\n", "cells"),
        ('store,price\n"7,1\n8,2\n', "every quote closed"),
        ("store,price\nZürich,1\n".encode("cp1252"), "not utf-8"),
        ("store,price\n7,1\nZürich,1\n".encode("cp1252"), "Line 3 .* --encoding"),
        ('store,price\n"a\nb",1\n\n"8"x,1\n9,1\n', """Line 5 .* '"8"x,1', has a stray quote"""),
        ("store;price\n7;1,5\n8;2.5\n9;3,5\n", "'2.5' in column 'price', data row 2"),
        ("store,price\n7,1\n8,$2\n", r"'\$2' in column 'price', data row 2 .* not a number"),
        ('store,price\n7,"1,250"\n', "'1,250' .* --decimal"),
        ("store;price\n7;950\n8;1.250\n", "'1.250' .* --decimal"),
        ("store;price\n7;2,5\n8;1.250\n", "'1.250' .* --decimal"),
        ("store,price\n7,1\n8,2\nTotal,3\n", "'Total' .* totals row"),
        ("store,price\nA,1\nA ,2\n", "'A ' .* differs from 'A' only in spaces"),
    ],
)
def test_refusals(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("cell", "decimal", "value"),
    [("1,250", ",", 1.25), ("1,250", ".", 1250), ("1.250,5", ",", 1250.5), ("1\xa0250,5", ",", 1250.5)],
)
def test_a_stated_decimal_mark_settles_it(tmp_path, cell, decimal, value):
    assert read(tmp_path, f"store:price\n7:{cell}\n", delimiter=":", decimal=decimal)["price"] == [value]


def test_a_name_is_never_a_glob_or_a_query(tmp_path):
    (tmp_path / "it's 1.csv.gz").write_bytes(gzip.compress(b"store,price\nother,0\n"))
    assert read(tmp_path, gzip.compress(CLEAN.encode()), "it's [1].csv.gz") == ROWS


@pytest.mark.parametrize(
    ("row", "message"), [('"8,1', "Line 30002 .* '\"8,1'"), ("8,1,5", "Data row 30001 .* has 3 cells")]
)
def test_a_bad_row_far_down_a_file_is_named(tmp_path, row, message):
    rows = "7,1\n" * 30_000
    with pytest.raises(InputError, match=message):
        read(tmp_path, f"store,price\n{rows}{row}\n{rows}")


@pytest.mark.parametrize(("option", "delimiter"), [(r"\t", "\t"), ("||", "||")])
def test_a_stated_delimiter_of_a_file(tmp_path, option, delimiter):
    content = f'store{delimiter}price\n"a{delimiter}b"{delimiter}1\n'
    assert read(tmp_path, content, delimiter=option) == {"store": [f"a{delimiter}b"], "price": [1]}


@given(st.lists(st.text("a0 ,;'\"#\r\n|\\é", min_size=1, max_size=5), min_size=1, max_size=6))
def test_any_keys_that_the_csv_module_writes_come_back(tmp_path_factory, keys):
    text, path = io.StringIO(), tmp_path_factory.mktemp("csv") / "keys.csv"
    csv.writer(text).writerows([("store", "price"), *((key, 1) for key in keys)])
    path.write_bytes(text.getvalue().encode())
    assert read_sheet(str(path), ["store", "price"], CsvFormat()).table["store"].to_pylist() == keys


def test_keys_in_the_names_of_parquet_folders_keep_their_spelling(tmp_path):
    pd.DataFrame({"store": ["007", "7"], "price": [1, 2]}).to_parquet(tmp_path, partition_cols=["store"])
    sheet = read_sheet(str(tmp_path), ["store"], CsvFormat())
    assert sheet.typed({"store": sheet.key}).to_pydict() == {"price": [1, 2], "store": ["007", "7"]}


def test_a_parquet_folder_has_every_column_in_its_widest_type(tmp_path):
    first = {"x": pa.array([1], pa.float32()), "n": pa.array([1], pa.int8()), "kind": pd.Categorical(["a"])}
    second = {"promo": [True], "x": [123456789.0], "n": [2**53 + 1], "kind": ["b"]}
    assert read_parts(tmp_path, first, second).to_pydict() == {
        "x": [1, 123456789],
        "n": [1, 2**53 + 1],
        "kind": ["a", "b"],
        "promo": [None, True],
    }


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (7, "007", "x has incompatible types"),
        (0.5, 2**53 + 1, "9007199254740993"),
        (0.5, Decimal("0.1"), "'x' is a decimal in some files"),
        (datetime(2024, 1, 1), datetime(2024, 1, 1, tzinfo=UTC), "timezone"),
    ],
)
def test_parquet_files_whose_values_fit_no_one_type_are_refused(tmp_path, first, second, message):
    with pytest.raises(InputError, match=message):
        read_parts(tmp_path, {"x": [first]}, {"x": [second]})
