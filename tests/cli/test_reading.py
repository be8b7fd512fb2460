"""Files as people and spreadsheets save them: the clean file's result, or a message that names the cause."""

import csv
import gzip
import io
from datetime import UTC, date, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_spark_groups.cli.cells import Cells
from mlflow_spark_groups.cli.files import Sheet, read_sheet
from mlflow_spark_groups.errors import InputError

CLEAN = "store,price\n007,1250.5\n#1,2\nNA,\n"
ROWS = {"store": ["007", "#1", "NA"], "price": [1250.5, 2, None]}


def read(folder, content, name="sales.csv", delimiter=None, decimal=None):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    cells = Cells(read_sheet(str(folder / name), ["store", "price"], delimiter), ["price"], decimal)
    cells.refuse_totals()
    return cells.typed({"store": cells.key, "price": cells.number}).to_pydict()


SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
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


def typed(reader, texts, *arguments):
    cells = Cells(Sheet("file", pa.table({"c": texts}), {"c"}), [], None)
    return getattr(cells, reader)("c", *arguments).to_pylist()


@pytest.mark.parametrize(
    ("reader", "texts", "values"),
    [
        ("key", ["9007199254740993", "", "-7"], [2**53 + 1, None, -7]),
        ("key", ["7", "007", "1e3"], ["7", "007", "1e3"]),
        ("key", ["9" * 19], ["9" * 19]),
        ("key", ["2024-01-31"], [date(2024, 1, 31)]),
        ("key", ["31/01/2024", "01/02/2024"], [date(2024, 1, 31), date(2024, 2, 1)]),
        ("key", ["01/02/2024"], ["01/02/2024"]),
        ("key", ["1.2.2024", "01.02.2024"], ["1.2.2024", "01.02.2024"]),
        ("label", ["1", "0", "NA"], [1, 0, None]),
        ("label", [str(2**53 + 1), "0"], [2**53 + 1, 0]),
        ("integer", [str(2**53 + 1), "NA"], [2**53 + 1, None]),
        ("label", ["yes", "no"], ["yes", "no"]),
        ("measure", ["01234", "10001"], ["01234", "10001"]),
        ("number", ["TRUE", "false"], [True, False]),
        ("order", ["10", "9"], [10, 9]),
        ("order", ["2024-01-31T05:00+01:00"], [datetime(2024, 1, 31, 4, tzinfo=UTC)]),
    ],
)
def test_types(reader, texts, values):
    assert typed(reader, texts) == values


@pytest.mark.parametrize(
    "texts",
    [
        ["2024-01-31", "2024-02-01"],
        ["31/01/2024", "01/02/2024"],
        ["1/31/2024", "2/1/2024"],
        ["31.01.2024", "1.2.2024"],
        ["2024/1/31", "2024/2/1"],
        ["31-Jan-2024", "1-Feb-2024"],
        ["January 31, 2024", "February 1, 2024"],
    ],
)
def test_any_clear_spelling_of_dates(texts):
    days = [date(2024, 1, 31), date(2024, 2, 1), None]
    assert typed("order", [*texts, ""]) == typed("as_type", [*texts, ""], pa.date32()) == days
    times = [datetime(2024, 1, 31, 14, 5), datetime(2024, 2, 1, 14, 5)]
    texts = [f"{text} 2:05 PM" for text in texts]
    assert typed("as_type", texts, pa.timestamp("us")) == times


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["01/01/2024", "01/02/2024"], "'01/02/2024' .* day or the month first"),
        (["31/01/2024", "01/31/2024"], "no sure order"),
        (["31/01/24"], "no sure order"),
        (["Jan", "Feb"], "no sure order"),
    ],
)
def test_dates_that_could_sort_wrongly_are_refused(texts, message):
    with pytest.raises(InputError, match=message):
        typed("order", texts)


@pytest.mark.parametrize("cell", [" Süd ", "Su\u0308d"])
def test_a_key_that_only_looks_like_a_known_one_is_refused(cell):
    known = pa.chunked_array([["Süd", None, "a", "a "]])
    assert typed("text_key", ["a ", "new", "", "Süd"], known) == ["a ", "new", None, "Süd"]
    with pytest.raises(InputError, match="data row 2 .* differs from 'Süd' only in spaces"):
        typed("text_key", ["new", cell], known)


def test_a_word_among_date_keys_is_not_the_null_key():
    with pytest.raises(InputError, match="must hold values of type date32"):
        typed("as_type", ["2024-01-31", "NA"], pa.date32())


def test_007_is_not_the_integer_key_7():
    assert typed("as_type", ["7", "8.0", ""], pa.int64()) == [7, 8, None]
    with pytest.raises(InputError, match="'007' .* not a plain whole number"):
        typed("as_type", ["7", "007"], pa.int64())


@given(st.lists(st.text("a0 ,;'\"#\n|\\é", min_size=1, max_size=5), min_size=1, max_size=6))
def test_any_keys_that_the_csv_module_writes_come_back(tmp_path_factory, keys):
    text, path = io.StringIO(), tmp_path_factory.mktemp("csv") / "keys.csv"
    csv.writer(text, lineterminator="\n").writerows([("store", "price"), *((key, 1) for key in keys)])
    path.write_bytes(text.getvalue().encode())
    assert read_sheet(str(path), ["store", "price"]).table["store"].to_pylist() == keys


def test_keys_in_the_names_of_parquet_folders_keep_their_spelling(tmp_path):
    pd.DataFrame({"store": ["007", "7"], "price": [1, 2]}).to_parquet(tmp_path, partition_cols=["store"])
    cells = Cells(read_sheet(str(tmp_path), ["store"]), [], None)
    assert cells.typed({"store": cells.key}).to_pydict() == {"price": [1, 2], "store": ["007", "7"]}


def read_parts(folder, *parts):
    for number, part in enumerate(parts):
        pq.write_table(pa.table(part), folder / f"{number}.parquet")
    return read_sheet(str(folder), ["x"]).table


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
