"""Steps and grids, against the ranges that pandas makes."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mlflow_spark_groups.columns import calendar
from mlflow_spark_groups.columns.calendar import MISSING, Grid, Step
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.errors import InputError

pytestmark = pytest.mark.core
ZONE = "America/New_York"
SEASONS = {
    "15min": 96, "h": 24, "D": 7, "3D": 1, "B": 5, "W": 52, "2W": 26, "MS": 12, "ME": 12, "2MS": 6,
    "BMS": 12, "BME": 12, "QS": 4, "QE": 4, "BQE": 4, "YS": 1, "YE": 1,
}  # fmt: skip


def ticks_of(times):
    times = pd.Series(times)
    column = Column.of("t", pa.array(times).type, times.dtype)
    return calendar.to_ticks(pa.array(times), column), column


def continues(times, known):
    """The inferred step, if the first times' grid leads on to the rest."""
    ticks, column = ticks_of(times)
    step = calendar.infer([ticks[:known]], column)
    grid, positions = Grid.fit(ticks[:known], step, column.zone)
    assert (np.diff(positions) == 1).all()
    every = positions[0] + np.arange(len(ticks))
    assert grid.ticks(every).tolist() == ticks.tolist()
    assert grid.positions(ticks).tolist() == every.tolist()
    assert Step.parse(str(step), column) == step
    return step


@pytest.mark.parametrize("zone", [None, ZONE])
@pytest.mark.parametrize("freq", SEASONS)
def test_a_range_is_continued_as_pandas_does(freq, zone):
    for start in ("1965-02-27", "2024-03-08", "2024-11-01"):
        step = continues(pd.date_range(start, periods=400 if "Y" not in freq else 60, freq=freq, tz=zone), 30)
        assert (str(step), step.season) == (freq, SEASONS[freq])


def test_other_calendars():
    assert continues(np.arange(-20, 200, 5), 10) == Step("", 5)
    assert str(continues(pd.date_range("2020-01-01", periods=40, freq="MS").date, 5)) == "MS"
    for day in (15, 30):  # February has no 30th
        months = [pd.Timestamp(2023, 1, day) + pd.DateOffset(months=n) for n in range(1, 30)]
        assert str(continues(months, 8)) == "MS"
    midnights_in_utc = pd.date_range("2024-01-01", periods=200, tz="UTC").tz_convert(ZONE)
    assert str(continues(midnights_in_utc, 20)) == "D"
    by_local_clock = pd.date_range("2024-03-01", periods=1200, freq="6h").tz_localize(ZONE)
    assert str(continues(by_local_clock, 60)) == "6h"
    # Clocks in Sao Paulo skipped the midnight of 4 November 2018.
    days = pd.date_range("2018-10-20", periods=40).tz_localize(
        "America/Sao_Paulo", nonexistent="shift_forward"
    )
    assert str(continues(days, 10)) == "D"


def test_gaps_and_strays_do_not_change_the_step():
    days = pd.date_range("2024-01-01", periods=300)
    sparse = days[np.random.default_rng(0).random(300) < 0.4]
    ticks, column = ticks_of(sparse.insert(0, pd.Timestamp("2023-12-31 07:00")))
    weekly = ticks_of(days[:15:7])[0]
    step = calendar.infer([weekly, ticks], column)
    assert step == Step("D", 1)
    positions = Grid.fit(ticks, step, None)[1]
    assert positions[0] == MISSING
    assert (positions[1:] - positions[1]).tolist() == (sparse - sparse[0]).days.tolist()


def test_times_off_the_grid_have_no_position():
    ticks, _ = ticks_of(
        pd.to_datetime(["2024-01-05", "2024-01-06", "2024-01-08 01:00", None], format="ISO8601")
    )
    assert Grid(Step("B", 1), int(ticks[0])).positions(ticks).tolist() == [0, MISSING, MISSING, MISSING]
    assert calendar.to_ticks(np.array([1.0, 1.5, np.nan]), Column("t", "int32")).tolist() == [
        1,
        MISSING,
        MISSING,
    ]
    distant = ticks_of(np.array(["2024-01-01", "9999-12-31"], "M8[us]"))[0]
    assert Grid(Step("MS", 1), int(distant[0]), ZONE).positions(distant).tolist() == [MISSING, MISSING]


def test_what_has_no_step_is_refused():
    moments = pd.to_datetime(np.random.default_rng(0).integers(0, 10**9, 100), unit="s")
    ticks, column = ticks_of(moments)
    for sample in ([ticks], [ticks[:1]]):
        with pytest.raises(InputError, match="No step can be inferred from 't'.*Pass freq"):
            calendar.infer(sample, column)
    for freq in ("SMS", "often", "0D", "-1h", 3, None):
        with pytest.raises(InputError, match="which is not a step"):
            Step.parse(freq, column)
    with pytest.raises(InputError, match="holds integers"):
        Step.parse("D", Column("t", "int64"))


def test_a_repeated_local_hour_needs_its_zone():
    on_spark = Column.of("t", pa.timestamp("us", ZONE))
    with pytest.raises(InputError, match="2024-11-03 01:00:00 without a time zone"):
        calendar.to_ticks(pd.to_datetime(["2024-11-03 01:00"]).array, on_spark)
