"""Give types to columns that a file holds as text. A cell that could mean two things is refused."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NoReturn, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.cli import dates
from mlflow_spark_groups.cli.files import Sheet
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack.index import key_names
from mlflow_spark_groups.pack.reader import Pack

Column: TypeAlias = pa.ChunkedArray

_MISSING = r"(?i)^(|na|n/a|#n/a|nan|null|none)$"
_INTEGER = r"^(0|-?[1-9]\d*)$"
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_LOOKS_NUMERIC = r"^[+-]?[.,]?\d([\d.,'\pZ]*\d)?([eE][+-]?\d+)?$"
_BOOLEAN = r"(?i)^(true|false)$"
_CODE = r"^0\d"
_THOUSANDS = r"^[+-]?[1-9]\d{{0,2}}([{separator}'\pZ]\d{{3}})+([{mark}]\d*)?$"
_DATE = r"^\d{4}-\d\d-\d\d$"
_TIME = r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d"
_ZONE = _TIME + r".*(Z|[+-]\d\d(:?\d\d)?)$"
_TOTAL = r"(?i)^\s*(grand\s+)?(totals?|sum)\s*:?\s*$"


class Cells:
    """Types the text columns of one sheet.

    ``measures`` are the columns that may hold numbers; together they show which decimal mark the file uses.
    """

    def __init__(self, sheet: Sheet, measures: Iterable[str], decimal: str | None) -> None:
        self.sheet = sheet
        self.stated = decimal is not None
        self.mark = decimal or self._decimal_mark([name for name in measures if name in sheet.untyped])

    def typed(self, readers: dict[str, Callable[[str], Column]]) -> pa.Table:
        """The sheet's table, with each named column of text replaced by what its reader gives."""
        table = self.sheet.table
        for name, reader in readers.items():
            if name in self.sheet.untyped:
                table = table.set_column(table.column_names.index(name), name, reader(name))
        return table

    def number(self, name: str) -> Column:
        text = self._values(name)
        if pc.count(text).as_py() and _all(text, _BOOLEAN):
            return pc.cast(text, pa.bool_())
        separator = "," if self.mark == "." else "."
        if self.stated:
            grouped = _matches(text, _THOUSANDS.format(separator=separator, mark=self.mark))
            text = pc.if_else(grouped, pc.replace_substring_regex(text, rf"[{separator}'\pZ]", ""), text)
        plain = pc.replace_substring(text, self.mark, ".")
        wrong = pc.or_(pc.invert(_matches(plain, _NUMBER)), pc.match_substring(text, separator))
        if pc.any(wrong).as_py():
            if not self.stated and _matches(text.filter(wrong), _LOOKS_NUMERIC)[0].as_py():
                self._refuse_unclear(name, wrong)
            self._refuse(name, wrong, "is not a number. Correct or empty the cell, or do not use the column")
        return pc.cast(plain, pa.float64())

    def integer(self, name: str) -> Column:
        """Numbers, as integers if all are written so: a float would merge large ones."""
        text = self._values(name)
        exact = _all(text, _INTEGER) and _all(text, r"^-?\d{1,18}$")
        return pc.cast(text, pa.int64()) if exact else self.number(name)

    def measure(self, name: str) -> Column:
        """Numbers if most cells are, so that a stray word is an error and not a column of text."""
        text = self._values(name)
        numeric = _share(text, _LOOKS_NUMERIC) >= 0.5 and not pc.any(_matches(text, _CODE)).as_py()
        return self.number(name) if numeric or _all(text, _BOOLEAN) else self.key(name)

    def label(self, name: str) -> Column:
        """Class labels: whole numbers stay whole."""
        values = self.measure(name)
        whole = pa.types.is_floating(values.type) and pc.all(pc.equal(pc.floor(values), values)).as_py()
        return pc.cast(self.integer(name), pa.int64()) if whole else values

    def order(self, name: str) -> Column:
        """Values that sort as their writer meant them to."""
        text = self._values(name)
        if _all(text, _INTEGER):  # nanoseconds since 1970 do not fit a float
            return self.as_type(name, pa.int64())
        if _all(text, _TIME):
            return self.as_type(name, pa.timestamp("us", "UTC" if _all(text, _ZONE) else None))
        if _all(text, r"^[+-]?\d*[.,]?\d+$"):
            return self.number(name)
        if (moments := self._dates(name, text)) is not None:
            return moments
        # Such as 2024/01 and 2024-W05: the year first, and padded to one length.
        lengths = pc.utf8_length(text)
        wrong = pc.or_(pc.invert(_matches(text, r"^\d{4}\D")), pc.not_equal(lengths, pc.max(lengths)))
        if pc.any(wrong).as_py():
            self._refuse(name, wrong, "has no sure order. Use numbers, or dates written as 2024-01-31")
        return text

    def key(self, name: str) -> Column:
        """Integers or dates if each cell is just how one is written, else text: "007" is not 7."""
        text = self.as_type(name, pa.string())
        if not pc.count(text).as_py():
            return text
        if _all(text, _INTEGER) and pc.max(pc.utf8_length(text)).as_py() <= 18:
            return pc.cast(text, pa.int64())
        if _all(text, _DATE):
            return self.as_type(name, pa.date32())
        values, found = pc.unique(text).drop_null(), dates.readings(text)
        if len(found) == 1 and pc.count_distinct(found[0]).as_py() == len(values):
            return found[0]
        self._refuse_lookalikes(name, values, values)
        return text

    def text_key(self, name: str, known: Column) -> Column:
        """Text, in which a key that only looks like a known one is refused: a fallback would answer for it."""
        text, known = self.as_type(name, pa.string()), pc.unique(known).drop_null()
        values = pc.unique(text).drop_null()
        if len(unknown := values.filter(pc.invert(pc.is_in(values, known)))):
            self._refuse_lookalikes(name, unknown, known)
        return text

    def _refuse_lookalikes(self, name: str, values: pa.Array, known: pa.Array) -> None:
        looks = [pc.utf8_trim_whitespace(pc.utf8_normalize(own, "NFKC")) for own in (values, known)]
        twins = known.take(pc.index_in(*looks))
        if (at := pc.index(pc.not_equal(values, twins), True).as_py()) >= 0:
            why = f"differs from {twins[at].as_py()!r} only in spaces or in how a letter is coded. Spell both alike"
            self._refuse(name, pc.equal(self.sheet.table[name], values[at]), why)

    def _dates(self, name: str, text: Column) -> Column | None:
        if len(found := dates.readings(text)) > 1:
            why = "may have the day or the month first. Write dates as 2024-01-31"
            self._refuse(name, pc.not_equal(found[0], found[1]), why)
        return found[0] if found else None

    def as_type(self, name: str, kind: pa.DataType) -> Column:
        """A column as the type that a model was trained on."""
        if pa.types.is_string(kind) or pa.types.is_large_string(kind):
            return pc.if_else(pc.equal(self.sheet.table[name], ""), None, self.sheet.table[name])
        text = self._values(name, missing="^$")
        if pa.types.is_integer(kind):
            text = pc.replace_substring_regex(text, r"\.0$", "")  # as pandas writes integers beside a null
            if pc.any(wrong := pc.invert(_matches(text, _INTEGER))).as_py():
                self._refuse(name, wrong, "is not a plain whole number, as this column's values must be")
        elif pa.types.is_temporal(kind) and not getattr(kind, "tz", None):
            text = text if (moments := self._dates(name, text)) is None else pc.cast(moments, pa.string())
        try:
            return pc.cast(text, kind)
        except pa.ArrowException as error:
            raise InputError(
                f"Column {name!r} of {self.sheet.source} must hold values of type {kind}: {error}. "
                "Correct the cell; dates are written as 2024-01-31."
            ) from error

    def refuse_totals(self) -> None:
        """A spreadsheet's last row is often a sum, which would train as one more row or group."""
        for name in self.sheet.untyped:
            text = self.sheet.table[name]
            if len(text) and _matches(text[-1:], _TOTAL)[0].as_py():
                totals = _matches(text, _TOTAL)
                if pc.sum(totals).as_py() == 1:
                    self._refuse(name, totals, "looks like the label of a totals row. Delete that row")

    def _values(self, name: str, missing: str = _MISSING) -> Column:
        text = pc.utf8_trim_whitespace(self.sheet.table[name])
        return pc.if_else(_matches(text, missing), None, text)

    def _decimal_mark(self, names: list[str]) -> str:
        """The mark that some number proves: 2,5 and 0,125 do, but 1,250 does not."""
        columns = {name: self._values(name) for name in names}
        columns = {name: text for name, text in columns.items() if _share(text, _LOOKS_NUMERIC) >= 0.5}
        for mark in ".,":
            for text in columns.values():
                decimal = _matches(text, rf"^[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$")
                if pc.any(pc.and_not(decimal, _matches(text, r"^[+-]?[1-9]\d{0,2}.\d{3}$"))).as_py():
                    return mark
        # Files have semicolons where the comma is the decimal mark, and there 1.250 is over a thousand.
        for name, text in columns.items() if self.sheet.semicolons else ():
            if pc.any(pointed := _matches(text, r"^[+-]?\d+\.\d{3}$")).as_py():
                self._refuse_unclear(name, pointed)
        return "."

    def _refuse_unclear(self, name: str, wrong: Column) -> NoReturn:
        why = "may have a thousands separator. Say which mark is the decimal one: --decimal . or --decimal ,"
        self._refuse(name, wrong, why, end="")

    def _refuse(self, name: str, wrong: Column, why: str, end: str = ".") -> NoReturn:
        row = pc.index(wrong, True).as_py()
        value = self.sheet.table[name][row].as_py()
        raise InputError(
            f"{value!r} in column {name!r}, data row {row + 1} of {self.sheet.source}, {why}{end}"
        )


def typed_for(pack: Pack, sheet: Sheet, decimal: str | None, target: str | None = None) -> pa.Table:
    """A sheet's table, with its text read as the types that a pack was made with."""
    spec = pack.spec
    columns = spec.features + ([replace(spec.outputs[0], name=target)] if target else [])
    numbers = [own.name for own in columns if own.type.startswith(("int", "uint", "float", "double"))]
    unknown = [own.name for own in columns if own.type in ("any", "category")]
    cells = Cells(sheet, numbers + unknown, decimal)
    readers: dict[str, Callable[[str], Column]] = {own.name: cells.order for own in spec.order_by}
    for column in columns:
        if column.type == "array" and column.name in sheet.untyped:
            raise InputError(f"The feature {column.name!r} is an array, which CSV cannot hold. Use Parquet.")
        if column.type.startswith(("int", "uint")):
            readers[column.name] = cells.integer
        elif column.name in numbers + unknown:
            readers[column.name] = cells.number if column.name in numbers else cells.measure
        elif column.type != "array":
            readers[column.name] = partial(cells.as_type, kind=column.arrow)
    for key, stored in zip(spec.keys, key_names(len(spec.keys)), strict=True):
        if key.type == "string" and key.name in sheet.untyped:
            readers[key.name] = partial(cells.text_key, known=pack.groups([stored])[stored])
        else:
            readers[key.name] = partial(cells.as_type, kind=key.arrow)
    return cells.typed(readers)


def _matches(text: Column, pattern: str) -> Column:
    return pc.match_substring_regex(text, pattern)


def _all(text: Column, pattern: str) -> bool:
    return pc.all(_matches(text, pattern), min_count=0).as_py()


def _share(text: Column, pattern: str) -> float:
    """The share of cells that match, among those with a value; 1 if none has."""
    share = pc.mean(_matches(text, pattern)).as_py()
    return 1.0 if share is None else share
