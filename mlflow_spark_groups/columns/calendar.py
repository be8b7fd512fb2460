"""The periods of a time series: its step, and the position of each date on its grid.

Times are handled as *ticks*, which are int64: an integer column's own values, or else microseconds since 1970.
Those of timestamps with a zone count in UTC, so the hour that clocks repeat is two different hours.
"""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.columns import conversion
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.errors import InputError

MISSING = np.iinfo(np.int64).min  # the tick of a null, and the position of a time that is off the grid
DAY = 86_400_000_000
# Steps of months, by the day that they fall on. Where several fit equally well, the first is taken.
_MONTHS = ("ME", "MS", "BME", "BMS")
_OFFSETS = {
    f"{business}{period}{edge}": ("B" * bool(business) + unit, months)
    for business in ("", "B", "Business")
    for period, months in (("Month", 1), ("Quarter", 3), ("Year", 12))
    for edge, unit in (("Begin", "MS"), ("End", "ME"))
} | {"Day": ("D", 1), "Week": ("D", 7), "BusinessDay": ("B", 1)}
_CLOCK_UNITS = {"h": 3_600_000_000, "min": 60_000_000, "s": 1_000_000, "ms": 1000, "us": 1}
_LEAST_REGULAR = 0.2  # the share of neighbouring rows that must be one step apart, for it to be inferred


def holds_integers(column: Column) -> bool:
    return column.type.startswith(("int", "uint"))


def to_ticks(values: conversion.Array | pa.Array | pa.ChunkedArray, column: Column) -> np.ndarray:
    """A time column from any interface. A null, or a fraction among integers, becomes `MISSING`."""
    if holds_integers(column):
        whole = Column(column.name, "int64")
        is_arrow = isinstance(values, pa.Array | pa.ChunkedArray)
        found = conversion.restore(conversion.from_arrow(values) if is_arrow else values, whole)
        if (odd := conversion.misfits(found, whole)) is None:
            return found
        return np.where(odd, MISSING, np.where(odd, 0, conversion.to_floats(found)).astype(np.int64))
    if isinstance(values, pd.Categorical):
        values = np.asarray(values, object)
    moments = conversion.to_moments(values, column)
    if (moments.type.tz is None) == (column.type == "instant"):
        moments = pa.array(_in_zone(conversion.from_arrow(moments), column))
    return (
        moments.cast(pa.timestamp("us", moments.type.tz), safe=False)
        .view(pa.int64())
        .fill_null(MISSING)
        .to_numpy()
    )


def _in_zone(times: conversion.Array, column: Column) -> conversion.Array:
    """Give times the column's zone, or take theirs away if it has none."""
    if times.tz is not None:
        return times.tz_localize(None)
    zoned = times.tz_localize(column.zone, ambiguous="NaT", nonexistent="NaT")
    is_local = isinstance(column.pandas_dtype, np.dtype)  # as Spark hands timestamps to Python
    if len(unclear := times[(zoned.isna() | (not is_local)) & ~times.isna()]):
        raise InputError(
            f"Column {column.name!r} has {unclear[0]} without a time zone, so it could be more than one moment. "
            "Give it a zone or, on Spark, use transform."
        )
    return zoned


def from_ticks(ticks: np.ndarray, column: Column) -> pa.Array:
    """The inverse of `to_ticks`."""
    array = pa.array(ticks, pa.int64(), mask=ticks == MISSING)
    if holds_integers(column):
        return array
    moments = array.view(pa.timestamp("us", column.zone))
    return moments.cast(pa.date32()) if column.type == "date" else moments


def describe(tick: int, column: Column) -> str:
    if tick == MISSING:
        return "null"
    return str(from_ticks(np.array([tick]), column)[0].as_py()).removesuffix(" 00:00:00")


def local(ticks: np.ndarray, zone: str | None) -> np.ndarray:
    """What the clocks of a zone show."""
    if zone is None:
        return ticks
    return _for_pandas(ticks).tz_localize("UTC").tz_convert(zone).tz_localize(None).asi8 // 1000


def _absolute(ticks: np.ndarray, zone: str | None) -> np.ndarray:
    """The inverse of `local`: the first of a repeated time, and for a skipped one the moment that follows."""
    if zone is None:
        return ticks
    firsts = np.ones(len(ticks), bool)
    return _for_pandas(ticks).tz_localize(zone, ambiguous=firsts, nonexistent="shift_forward").asi8 // 1000


def _for_pandas(ticks: np.ndarray) -> pd.DatetimeIndex:
    """Times before 1685 or after 2255, for which nanoseconds have no room, are moved in, and so are off any grid."""
    return pd.DatetimeIndex((ticks.clip(-9 * 10**15, 9 * 10**15) * 1000).view("M8[ns]"))


class Step(NamedTuple):
    """``length`` integers (the unit ""), microseconds ("us"), days ("D"), business days ("B") or months."""

    unit: str
    length: int

    @classmethod
    def parse(cls, freq: object, column: Column) -> Step:
        """From the option ``freq``, or from what ``str`` gives."""
        if holds_integers(column):
            is_count = (
                isinstance(freq, numbers.Integral | str) and str(freq).isdecimal() and int(str(freq)) > 0
            )
            if not is_count:
                raise InputError(
                    f"freq is {freq!r}, but {column.name!r} holds integers. Give a positive integer."
                )
            return cls("", int(str(freq)))
        try:
            offset = pd.tseries.frequencies.to_offset(freq)
            if type(offset).__name__ in _OFFSETS:
                unit, length = _OFFSETS[type(offset).__name__]
                step = cls(unit, length * offset.n)
            else:
                step = cls("us", offset.nanos // 1000)
        except (ValueError, TypeError, AttributeError):
            step = cls("", 0)
        if step.length < 1 or (column.type == "date" and step.unit == "us"):
            shorter = "" if column.type == "date" else "'15min', 'h', "
            raise InputError(
                f"freq is {freq!r}, which is not a step that {column.name!r} can have. Give one such as {shorter}"
                "'D', 'B', 'W', 'MS', 'ME', 'QS' or 'YS'. For another calendar, number the periods with integers."
            )
        return step

    def __str__(self) -> str:
        unit, length = self
        if unit == "us":
            unit = next(name for name, size in _CLOCK_UNITS.items() if length % size == 0)
            length //= _CLOCK_UNITS[unit]
        elif unit == "D" and length % 7 == 0:
            unit, length = "W", length // 7
        elif unit in _MONTHS and length in (3, 12):
            unit, length = unit.replace("M", "Q" if length == 3 else "Y"), 1
        return unit if unit and length == 1 else f"{length}{unit}"

    @property
    def season(self) -> int:
        """The steps in the usual cycle: a day of hours, a week of days, or a year of weeks or months."""
        cycle = {"": 1, "us": DAY, "B": 5, "D": 7 if self.length == 1 else 364}.get(self.unit, 12)
        return cycle // self.length if cycle % self.length == 0 else 1

    @property
    def in_a_decade(self) -> float:
        """About how many steps make ten years; infinite for integers."""
        return {"": np.inf, "us": 3653 * DAY, "D": 3653, "B": 2610}.get(self.unit, 120) / self.length

    def units(self, clock: np.ndarray) -> np.ndarray:
        """The number of the unit in which each time falls."""
        if self.unit in ("", "us"):
            return clock
        days = clock // DAY
        if self.unit == "B":
            return np.busday_count(np.datetime64(0, "D"), days.view("M8[D]"))
        return days if self.unit == "D" else days.view("M8[D]").astype("M8[M]").view(np.int64)

    def after(self, origin: int, positions: np.ndarray) -> np.ndarray:
        """The times that lie these numbers of steps after ``origin``, on the same clock."""
        if self.unit in ("", "us", "D"):
            return origin + positions * (self.length * (DAY if self.unit == "D" else 1))
        day, time_of_day = np.datetime64(origin // DAY, "D"), origin % DAY
        if self.unit == "B":
            days = np.busday_offset(day, positions * self.length, roll="forward")
            return days.view(np.int64) * DAY + time_of_day
        months = day.astype("M8[M]") + positions * self.length
        starts, ends = months.astype("M8[D]"), (months + 1).astype("M8[D]") - 1
        if self.unit == "MS":  # or the origin's day of the month, such as the 15th
            days = np.minimum(starts + (day - day.astype("M8[M]")), ends)
        elif self.unit == "BMS":
            days = np.busday_offset(starts, 0, roll="forward")
        else:
            days = ends if self.unit == "ME" else np.busday_offset(ends, 0, roll="backward")
        return days.view(np.int64) * DAY + time_of_day


class Grid(NamedTuple):
    """The periods of one series, numbered from 0 at ``origin``, which is a time on the clocks of ``zone``."""

    step: Step
    origin: int
    zone: str | None = None  # None for UTC, or for a column that has no zone

    @classmethod
    def fit(cls, ticks: np.ndarray, step: Step, zone: str | None) -> tuple[Grid, np.ndarray]:
        """The grid that most of these rising times lie on, and their positions."""
        best, most = None, -1
        for clock in _clocks(ticks, step, zone):
            # The first time may itself be off the grid, or moved by a short month or a change of clocks.
            for origin in local(ticks[[0, len(ticks) // 2, -1]], clock).tolist():
                grid = cls(step, origin, clock)
                positions = grid.positions(ticks)
                if (count := int(np.count_nonzero(positions != MISSING))) == len(ticks):
                    return grid, positions
                if count > most:
                    best, most = (grid, positions), count
        assert best
        return best

    def ticks(self, positions: np.ndarray) -> np.ndarray:
        return _absolute(self.step.after(self.origin, positions), self.zone)

    def nearest(self, ticks: np.ndarray) -> np.ndarray:
        """For each time, the position of a period next to it."""
        counts = self.step.units(np.append(local(ticks, self.zone), self.origin))
        return (counts[:-1] - counts[-1] + self.step.length // 2) // self.step.length

    def positions(self, ticks: np.ndarray) -> np.ndarray:
        """`MISSING` for a time that is not the time of a period."""
        is_null = ticks == MISSING
        found = self.nearest(np.where(is_null, self.origin, ticks))
        return np.where((self.ticks(found) == ticks) & ~is_null, found, MISSING)


def _clocks(ticks: np.ndarray, step: Step, zone: str | None) -> list[str | None]:
    """The clocks by which a series may keep time, the likeliest first.

    Hours run on through a change of clocks, and days keep their local time, unless they start at midnight in UTC.
    """
    if zone in (None, "UTC"):
        return [None]
    is_utc = step.unit == "us" or (ticks[0] % DAY == 0 and local(ticks[:1], zone)[0] % DAY != 0)
    return [None, zone] if is_utc else [zone, None]


def infer(sample: Sequence[np.ndarray], column: Column) -> Step:
    """The step by which most neighbouring rows differ, in some series' ticks."""
    series = [ticks for ticks in (np.unique(each[each != MISSING]) for each in sample) if len(ticks) > 1]
    votes = Counter[Step]()
    for step in dict.fromkeys(step for ticks in series for step in _likely_steps(ticks, column)):
        for ticks in series:
            positions = Grid.fit(ticks, step, column.zone)[1]
            votes[step] += int(np.count_nonzero(np.diff(positions[positions != MISSING]) == 1))
    units = (*_MONTHS, "D", "B", "us", "")
    ranked = sorted(votes, key=lambda step: (-votes[step], units.index(step.unit), step.length))
    if not ranked or votes[ranked[0]] < _LEAST_REGULAR * sum(len(ticks) - 1 for ticks in series):
        raise InputError(
            f"No step can be inferred from {column.name!r}, whose values are too few or too irregular. Pass freq, "
            "or sum the rows into one for each series and period."
        )
    return ranked[0]


def _likely_steps(ticks: np.ndarray, column: Column) -> Iterator[Step]:
    clock = local(ticks, column.zone)
    if holds_integers(column):
        units = [""]
    elif np.median(np.diff(ticks)) < DAY * 23 // 24:
        units, clock = ["us"], ticks
    else:
        units = [*_MONTHS, "D", "B"] + ["us"] * (column.type != "date")
    for unit in units:
        gaps = np.diff(Step(unit, 1).units(clock))
        if (gaps := gaps[gaps > 0]).size:
            lengths, counts = np.unique(gaps, return_counts=True)
            length = int(lengths[counts.argmax()])
            yield Step(unit, 1 if unit == "B" else length)
