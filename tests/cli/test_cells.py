"""The types that text cells get, by their role."""

from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

from mlflow_spark_groups.cli.cells import Sheet
from mlflow_spark_groups.errors import InputError


def typed(parser, texts, *arguments):
    sheet = Sheet("file", pa.table({"c": texts}), ["c"])
    return getattr(sheet, parser)("c", *arguments).to_pylist()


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
        ("number_or_text", ["01234", "10001"], ["01234", "10001"]),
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
        (["30/01/2024", "31/01/2024", "32/01/2024"], "'32/01/2024' .* data row 3"),
        (["9", "10", "later"], "'later' .* data row 3"),
        (["2024-W05", "2024-W06", "2024-W06 (est.)"], "data row 3"),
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


def test_the_bad_date_is_named_and_not_the_first():
    with pytest.raises(InputError, match="'soon' .* data row 3"):
        typed("as_type", ["30/01/2024", "31/01/2024", "soon"], pa.date32())


def test_007_is_not_the_integer_key_7():
    assert typed("as_type", ["7", "8.0", ""], pa.int64()) == [7, 8, None]
    with pytest.raises(InputError, match="'007' .* not a plain whole number"):
        typed("as_type", ["7", "007"], pa.int64())
