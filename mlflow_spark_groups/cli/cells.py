"""Give types to the columns that a file holds as text. A cell that could mean two things is refused.

CSV libraries guess instead: DuckDB reads the key 1e3 as 1000, and 31/01/24 as a day in 2031.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.compute import match_substring_regex as matches

from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.errors import InputError

Cells: TypeAlias = pa.ChunkedArray
Parser: TypeAlias = Callable[[str], Cells]  # gives the column of that name, typed

_MISSING = r"(?i)^(|na|n/a|#n/a|nan|null|none)$"
_INTEGER = r"^(0|-?[1-9]\d*)$"
_INT64 = r"^(0|-?[1-9]\d{0,17})$"
_DECIMAL = r"^[+-]?\d*[.,]?\d+$"
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_LOOKS_NUMERIC = r"^[+-]?[.,]?\d([\d.,'\pZ]*\d)?([eE][+-]?\d+)?$"
_BOOLEAN = r"(?i)^(true|false)$"
_TIME = r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d"
_ZONE = _TIME + r".*(Z|[+-]\d\d(:?\d\d)?)$"
_TOTAL = r"(?i)^\s*(grand\s+)?(totals?|sum)\s*:?\s*$"
_DAYS = (
    *(mark.join(parts) for mark in "/-." for parts in (("%Y", "%m", "%d"), ("%d", "%m", "%Y"))),
    *("%m/%d/%Y", "%m-%d-%Y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
_FORMATS = [day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")]
_NO_NUMBER = (
    "is not a number. Correct or empty the cell. If the column is text, leave it out, or train an estimator that "
    "takes text, such as a booster or, for a target, a classifier."
)
_UNCLEAR = "may have a thousands separator. Say which mark is the decimal one: --decimal . or --decimal ,"


@dataclass
class Sheet:
    """A file's rows, with a parser for each role that a column can have."""

    source: str
    table: pa.Table
    untyped: list[str]  # the columns that the file could only give as text
    delimiter: str = ","
    decimal: str | None = None  # the decimal mark, if the user stated it
    _mark: str = field(default=".", init=False)

    def typed(self, parsers: dict[str, Parser]) -> pa.Table:
        """The table, with each named column of text replaced by what its parser gives."""
        untyped = set(self.untyped)
        names = [name for name in parsers if name in untyped]
        numeric = (self.number, self.integer, self.number_or_text, self.label)
        self._mark = self.decimal or self._decimal_mark([name for name in names if parsers[name] in numeric])
        if not names:
            return self.table
        # Replacing the columns one by one would copy the schema each time.
        columns = dict(zip(self.table.column_names, self.table.columns, strict=True))
        return pa.table(columns | {name: parsers[name](name) for name in names})

    def parser_for(self, column: Column) -> Parser:
        """The parser that gives a feature or a target the type that it had in training."""
        if (dtype := column.categories_dtype) is not None:
            column = Column.of(column.name, pa.array(dtype.categories).type)
            if column.type in ("any", "span"):  # intervals and periods are matched by their text
                return self.text
        if column.type == "array" and column.name in self.untyped:
            raise InputError(f"The feature {column.name!r} is an array, which CSV cannot hold. Use Parquet.")
        if column.type in ("span", "time"):  # scoring reads their text
            return partial(self.as_type, kind=pa.string())
        if column.type in ("any", "category", "array"):
            return self.number_or_text
        if pa.types.is_integer(column.arrow):
            return self.integer
        return self.number if pa.types.is_floating(column.arrow) else partial(self.as_type, kind=column.arrow)

    def text(self, name: str) -> Cells:
        return pc.if_else(pc.equal(self.table[name], ""), None, self.table[name])

    def number(self, name: str) -> Cells:
        text = self._trimmed(name)
        if pc.count(text).as_py() and _all(text, _BOOLEAN):
            return pc.cast(text, pa.bool_())
        separator = "," if self._mark == "." else "."
        if self.decimal:
            grouped = matches(text, rf"^[+-]?[1-9]\d{{0,2}}([{separator}'\pZ]\d{{3}})+([{self._mark}]\d*)?$")
            text = pc.if_else(grouped, pc.replace_substring_regex(text, rf"[{separator}'\pZ]", ""), text)
        plain = pc.replace_substring(text, self._mark, ".")
        wrong = pc.or_(pc.invert(matches(plain, _NUMBER)), pc.match_substring(text, separator))
        if not self.decimal and _all(text.filter(wrong)[:1], _LOOKS_NUMERIC):
            self._refuse(name, wrong, _UNCLEAR)
        self._refuse(name, wrong, _NO_NUMBER)
        return pc.cast(plain, pa.float64())

    def integer(self, name: str) -> Cells:
        """Numbers, as integers if all are written so, because floats would merge large ones."""
        text = self._trimmed(name)
        return pc.cast(text, pa.int64()) if _all(text, _INT64) else self.number(name)

    def number_or_text(self, name: str) -> Cells:
        """Numbers if most cells are, so that a stray word is an error. A leading zero marks a code."""
        text = self._trimmed(name)
        numeric = _mostly_numbers(text) and not pc.any(matches(text, r"^0\d")).as_py()
        return self.number(name) if numeric or _all(text, _BOOLEAN) else self.key(name)

    def number_or_category(self, name: str) -> Cells:
        """Dates are refused: as categories, all later ones would be unknown."""
        values = self.number_or_text(name)
        return self.number(name) if pa.types.is_temporal(values.type) else values

    def label(self, name: str) -> Cells:
        """Class labels, among which whole numbers are integers."""
        values = self.number_or_text(name)
        whole = pa.types.is_floating(values.type) and pc.all(pc.equal(pc.floor(values), values)).as_py()
        return pc.cast(self.integer(name), pa.int64()) if whole else values

    def order(self, name: str) -> Cells:
        """Numbers, dates, or text that sorts in the order of time."""
        text = self._trimmed(name)
        if _all(text, _INTEGER):  # nanoseconds since 1970 do not fit a float
            return self.as_type(name, pa.int64())
        if _all(text, _TIME):
            return self.as_type(name, pa.timestamp("us", "UTC" if _all(text, _ZONE) else None))
        if _all(text, _DECIMAL):
            return self.number(name)
        dates = self._dates(name, text)
        if dates.null_count == text.null_count:
            return dates
        # Periods such as 2024/01 and 2024-W05 sort as text if the year is first and all have one length.
        lengths = pc.utf8_length(text)
        periods = pc.and_(matches(text, r"^\d{4}\D"), pc.equal(lengths, pc.mode(lengths)[0]["mode"]))
        # The row at fault is one that is unlike most others, whichever kind those are.
        kinds = [periods, pc.is_valid(dates), matches(text, _DECIMAL), matches(text, _TIME)]
        wrong = pc.and_not(pc.is_valid(text), max(kinds, key=lambda fits: pc.sum(fits).as_py()))
        self._refuse(name, wrong, "has no sure order. Use numbers, or dates written as 2024-01-31.")
        return text

    def key(self, name: str) -> Cells:
        """Integers or dates if every cell is clearly one, else text: "007" is not 7."""
        text = self.text(name)
        if not pc.count(text).as_py():
            return text
        if _all(text, _INT64):
            return pc.cast(text, pa.int64())
        if _all(text, r"^\d{4}-\d\d-\d\d$"):
            return self.as_type(name, pa.date32())
        readings = _date_readings(text)
        if len(readings) == 1 and pc.count_distinct(readings[0]) == pc.count_distinct(text):
            return readings[0]
        self._refuse_lookalikes(name, pc.unique(text), pc.unique(text))
        return text

    def text_key(self, name: str, known: Cells) -> Cells:
        """Text. A key that only looks like a known one is refused, or a fallback would answer for it."""
        values = pc.unique(text := self.text(name))
        self._refuse_lookalikes(name, values.filter(pc.invert(pc.is_in(values, known))), pc.unique(known))
        return text

    def as_type(self, name: str, kind: pa.DataType) -> Cells:
        """Exactly this type. Only an empty cell is null, so that "NA" is not taken for the null key."""
        if pa.types.is_string(kind):
            return self.text(name)
        text = self._trimmed(name, missing="^$")
        if pa.types.is_integer(kind):
            text = pc.replace_substring_regex(text, r"\.0$", "")  # as pandas writes integers beside a null
            why = "is not a plain whole number, as this column's values must be."
            self._refuse(name, pc.invert(matches(text, _INTEGER)), why)
        elif pa.types.is_temporal(kind) and not getattr(kind, "tz", None):
            text = pc.coalesce(pc.cast(self._dates(name, text), pa.string()), text)
        try:
            return pc.cast(text, kind)
        except pa.ArrowException:
            why = (
                f"is in a column that must hold values of type {kind}. Correct it; write dates as 2024-01-31."
            )
            for value in pc.unique(text):  # Arrow's error does not say which row failed
                try:
                    value.cast(kind)
                except pa.ArrowException:
                    self._refuse(name, pc.equal(text, value), why)
            raise

    def refuse_totals(self) -> None:
        """A spreadsheet's last row is often a sum, which would train as one more row or group."""
        for name in self.untyped:
            text = self.table[name]
            if pc.any(matches(text[-1:], _TOTAL)).as_py() and pc.sum(matches(text, _TOTAL)).as_py() == 1:
                self._refuse(
                    name, matches(text, _TOTAL), "looks like the label of a totals row. Delete that row."
                )

    def _trimmed(self, name: str, missing: str = _MISSING) -> Cells:
        text = pc.utf8_trim_whitespace(self.table[name])
        return pc.if_else(matches(text, missing), None, text)

    def _dates(self, name: str, text: Cells) -> Cells:
        """The cells as dates or times, null where they are neither."""
        first, *others = _date_readings(text) or [pa.nulls(len(text))]
        for other in others:
            why = "may have the day or the month first. Write dates as 2024-01-31."
            self._refuse(name, pc.not_equal(first, other), why)
        return first

    def _decimal_mark(self, names: list[str]) -> str:
        """The mark that most numbers prove: 2,5 and 0,125 prove the comma, but 1,250 does not."""
        if self.delimiter != ";" and not any(
            pc.any(matches(self.table[name], ",")).as_py() for name in names
        ):
            return "."
        columns = {name: text for name in names if _mostly_numbers(text := self._trimmed(name))}
        proofs = {".": 0, ",": 0}
        for text in columns.values():
            clear = text.filter(pc.invert(matches(text, r"^[+-]?[1-9]\d{0,2}.\d{3}$")))
            for mark in proofs:
                proofs[mark] += pc.sum(matches(clear, rf"^[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$")).as_py() or 0
        # Semicolons suggest a decimal comma, and then 1.250 would be over a thousand.
        if self.delimiter == ";" and not any(proofs.values()):
            for name, text in columns.items():
                self._refuse(name, matches(text, r"^[+-]?\d+\.\d{3}$"), _UNCLEAR)
        return max(proofs, key=proofs.__getitem__)

    def _refuse_lookalikes(self, name: str, values: pa.Array, known: pa.Array) -> None:
        normalized = [pc.utf8_trim_whitespace(pc.utf8_normalize(keys, "NFKC")) for keys in (values, known)]
        twins = known.take(pc.index_in(*normalized))
        if (at := pc.index(pc.not_equal(values, twins), True).as_py()) >= 0:
            why = f"differs from {twins[at].as_py()!r} only in spaces or in how a letter is coded. Spell both alike."
            self._refuse(name, pc.equal(self.table[name], values[at]), why)

    def _refuse(self, name: str, wrong: Cells, why: str) -> None:
        """Raise for the first row that ``wrong`` marks, if it marks any."""
        if (row := pc.index(wrong, True).as_py()) >= 0:
            value = self.table[name][row].as_py()
            raise InputError(f"{value!r} in column {name!r}, data row {row + 1} of {self.source}, {why}")


def _date_readings(text: Cells) -> list[Cells]:
    """The column as dates, under the formats that fit most cells. Two readings mean that it is ambiguous."""
    values, readings = pc.unique(text).drop_null(), list[pa.Array]()
    cells = values.to_pylist()
    for spelling in _FORMATS if cells else ():
        if pd.notna(
            pd.to_datetime(cells[0], format=spelling, errors="coerce")
        ):  # rules out most formats quickly
            parsed = pa.array(pd.to_datetime(cells, format=spelling, errors="coerce"), pa.timestamp("us"))
            reading = parsed if "%M" in spelling else parsed.cast(pa.date32())
            readings += [] if reading in readings else [reading]
    fewest = min((reading.null_count for reading in readings), default=0)
    return [
        pc.take(reading, pc.index_in(text, values)) for reading in readings if reading.null_count == fewest
    ]


def _all(text: Cells, pattern: str) -> bool:
    return pc.all(matches(text, pattern), min_count=0).as_py()


def _mostly_numbers(text: Cells) -> bool:
    share = pc.mean(matches(text, _LOOKS_NUMERIC)).as_py()
    return share is None or share >= 0.5
