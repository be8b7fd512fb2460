"""The one conversion of a column, from any interface, to the form in which it reached the models.

Training goes through it too, so the two cannot drift apart. `restore` works on a whole batch. A few values
do not fit the trained dtype, such as a null among integers. Those rows are the `misfits`: they go to a model
in a call of their own, and `narrow` gives each call its dtype, so that no row changes its neighbours' values.
"""

from __future__ import annotations

import datetime
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns.arrays import is_list, one_chunk
from mlflow_spark_groups.columns.column import Column, is_number, is_text
from mlflow_spark_groups.errors import InputError

Array = Any  # a NumPy array, or one of pandas' extension arrays
NULLS = {"nan": np.nan, "none": None, "na": pd.NA}
UNSEEN = "unseen"  # as a spelling: the example had no null, so one stays as it is given
_MASKED = (pd.arrays.IntegerArray, pd.arrays.BooleanArray)
_NUMBERS = ("integer", "floating", "mixed-integer-float", "integer-na", "boolean", "decimal")


def from_arrow(values: pa.Array | pa.ChunkedArray) -> Array:
    """Without loss: integers beside a null stay integers."""
    kind = values.type
    if is_list(kind):  # no Python object per row
        return pd.arrays.ArrowExtensionArray(values)
    if pa.types.is_floating(kind) or (is_number(kind) and not values.null_count):
        return values.to_numpy(zero_copy_only=False)
    if is_number(kind):
        masked = pd.arrays.BooleanArray if pa.types.is_boolean(kind) else pd.arrays.IntegerArray
        filled = values.fill_null(pa.scalar(0).cast(kind))
        return masked(np.array(filled), np.array(values.is_null()))
    if isinstance(kind, pa.DictionaryType) and isinstance(
        kind.value_type, pa.ExtensionType
    ):  # as pandas.cut makes
        coded = one_chunk(values)
        return pd.Categorical.from_codes(
            np.array(coded.indices.fill_null(-1)), coded.dictionary.to_pandas(), kind.ordered
        )
    series = values.to_pandas()
    return series.to_numpy() if series.dtype == object else series.array


def restore(values: Array, column: Column) -> Array:
    """A batch's values in the column's trained form, as far as that holds them."""
    if isinstance(values, pd.Categorical) and column.type not in ("category", "any"):
        values = np.asarray(values, object)
    return _BY_TYPE.get(column.type, _numbers)(values, column)


def misfits(values: Array, column: Column) -> np.ndarray | None:
    """The rows of restored values that the trained dtype cannot hold, or None if it holds all."""
    if column.type == "any":
        return values.isna() if isinstance(values, _MASKED) else None
    if (known := column.categories_dtype) is not None:
        return (
            values.codes >= len(known.categories) if len(values.categories) > len(known.categories) else None
        )
    if not column.is_whole or values.dtype == column.pandas_dtype:
        return None
    wanted, numbers = column.pandas_dtype, to_floats(values)
    limits = np.iinfo(getattr(wanted, "numpy_dtype", wanted)) if wanted.kind != "b" else None
    fits = (numbers >= (limits.min if limits else 0)) & (numbers <= (limits.max if limits else 1))
    fits &= numbers == np.rint(numbers)
    return ~fits if isinstance(wanted, np.dtype) else ~fits & ~np.isnan(numbers)


def narrow(values: Array, column: Column, fits: bool) -> Array:
    """The restored values of one call to a model. ``fits`` says that the trained dtype is to hold them."""
    if (known := column.categories_dtype) is not None:
        unseen = values.categories[np.unique(values.codes[values.codes >= len(known.categories)])]
        if len(unseen) and known.ordered:
            raise InputError(
                f"Column {column.name!r} holds {unseen[0]!r}, which has no place among its ordered categories "
                f"{known.categories[:20].tolist()}. Replace it, or train with that category."
            )
        return values.set_categories(known.categories.append(unseen) if len(unseen) else known.categories)
    if not fits:
        return to_floats(values)
    wanted = values.dtype.numpy_dtype if column.type == "any" else column.pandas_dtype
    if not isinstance(wanted, np.dtype):
        return pd.array(values).astype(wanted)
    return values.astype(wanted) if isinstance(values, np.ndarray) else values.to_numpy(wanted)


def to_floats(values: Array) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values.astype(np.float64, copy=False)
    return values.to_numpy(np.float64, na_value=np.nan)


def _wrong_type(values: Array, column: Column, wanted: str) -> InputError:
    cells = np.asarray(values[~pd.isna(values)], object)
    text = [cell for cell in cells if isinstance(cell, str)] if wanted != "text" else []
    found = (
        f"text, such as {text[0]!r}"
        if text
        else next(f"{cell!r:.80}" for cell in cells if not isinstance(cell, str))
    )
    return InputError(
        f"Column {column.name!r} holds {found}, but was trained as {wanted}. Cast it to {wanted}."
    )


def _unboxed(values: np.ndarray) -> Array:
    """Python numbers and nulls as an array."""
    missing = pd.isna(values)
    if pd.api.types.infer_dtype(values[~missing]) in ("integer", "boolean"):
        return from_arrow(pa.array(values, mask=missing))
    return np.where(missing, np.nan, values).astype(np.float64)


def _numbers(values: Array, column: Column) -> Array:
    wanted = column.pandas_dtype
    if values.dtype == wanted or column.dtype == "object":  # the latter is a decimal key
        return values
    if values.dtype.kind not in "fiub":
        values = np.asarray(values, object)
        if pd.api.types.infer_dtype(values[~pd.isna(values)]) not in (*_NUMBERS, "empty"):
            raise _wrong_type(values, column, column.type)
        values = _unboxed(values)
    if not column.is_whole:
        floats = to_floats(values)
        return floats.astype(wanted, copy=False) if isinstance(wanted, np.dtype) else pd.array(floats, wanted)
    if values.dtype.kind == "f":
        values = to_floats(values)
        if (
            np.isnan(values).any()
            and (blurred := values[np.isfinite(values) & (np.abs(values) >= 2**53)]).size
        ):
            raise InputError(
                f"Column {column.name!r} came as floats beside a null, and {blurred[0]:.0f} is too large for a "
                "float to hold exactly. In pandas, use the dtype 'Int64'; on Spark, use transform."
            )
    rows = misfits(values, column)
    return values if rows is not None and rows.any() else narrow(values, column, fits=True)


def _with_nulls(values: Array, spelling: str) -> np.ndarray:
    cells = np.array(values, object)
    if spelling != UNSEEN:
        cells[pd.isna(values)] = NULLS[spelling]
    return cells


def _is_text(values: Array) -> bool:
    if isinstance(values.dtype, pd.StringDtype):
        return True
    present = values[~pd.isna(values)]
    return not len(present) or pd.api.types.infer_dtype(np.asarray(present, object)) == "string"


def _text(values: Array, column: Column) -> Array:
    if not _is_text(values):
        raise _wrong_type(values, column, "text")
    wanted = column.pandas_dtype
    if isinstance(wanted, np.dtype) or column.null:
        return _with_nulls(values, column.null or "nan")
    return values if values.dtype == wanted else pd.array(_with_nulls(values, "none"), wanted)


def _categories(values: Array, column: Column) -> pd.Categorical:
    """Values that training did not see come after those that it saw, which so keep their codes."""
    given, known = pd.Categorical(values), column.categories_dtype
    if known is None:
        return given
    trained, found = known.categories, given.remove_unused_categories()
    values = (
        found.categories.to_numpy()
        if isinstance(found.categories.dtype, np.dtype)
        else found.categories.array
    )
    if isinstance(trained, pd.IntervalIndex | pd.PeriodIndex):  # outside pandas these travel as text
        places = trained.astype(str).get_indexer(found.categories.astype(str))
    else:
        plain = Column.of(column.name, pa.array(trained).type, trained.dtype)
        places = trained.get_indexer(pd.Index(restore(values, plain)))
    unseen = found.categories[places < 0]
    places[places < 0] = len(trained) + np.arange(len(unseen))
    categories = trained.append(unseen) if len(unseen) else trained
    return pd.Categorical.from_codes(np.append(places, -1)[found.codes], categories, known.ordered)


def to_moments(values: Array, column: Column) -> pa.Array:
    """Dates, timestamps or their ISO text, as Arrow timestamps that have a zone if they came with one."""
    try:
        moments = one_chunk(pa.array(values, from_pandas=True))
        if moments.null_count == len(moments):
            return pa.nulls(len(moments), pa.timestamp("us", column.zone))
        if pa.types.is_timestamp(moments.type):
            return moments
        if pa.types.is_date(moments.type):
            return moments.cast(pa.timestamp("us"))
        if is_text(moments.type):
            has_zone = pc.any(pc.match_substring_regex(moments, r"[T ].*[Z+-]")).as_py()
            unit = "ns" if pc.any(pc.match_substring_regex(moments, r"\.\d{7}")).as_py() else "us"
            return moments.cast(pa.timestamp(unit, "UTC" if has_zone and column.zone else None))
    except pa.ArrowException as error:
        raise InputError(
            f"Column {column.name!r} cannot be read as the {column.type}s that it was trained as: {error}. "
            "Write them as 2024-01-31 or 2024-01-31T09:30:00, all in one way."
        ) from error
    raise _wrong_type(values, column, f"{column.type}s")


def _timestamps(values: Array, column: Column) -> Array:
    wanted = column.pandas_dtype
    if isinstance(wanted, np.dtype) and values.dtype == wanted:
        return values
    times, has_zone = from_arrow(to_moments(values, column)), not isinstance(wanted, np.dtype)
    if times.tz is None and has_zone:
        raise InputError(
            f"Column {column.name!r} has {times[~times.isna()][0]} without a time zone, so it could be more than "
            "one moment. Give it a zone."
        )
    if times.tz is not None:
        times = times.tz_convert(column.zone) if column.zone else times
        times = times if has_zone else times.tz_localize(None)
    try:
        return times.as_unit(wanted.unit if has_zone else np.datetime_data(wanted)[0], round_ok=False)
    except ValueError:  # too fine or too distant for the trained unit, and no value may be changed
        return times


def _dates(values: Array, column: Column) -> np.ndarray:
    times = from_arrow(to_moments(values, column)).tz_localize(None)
    if len(inexact := times[(times != times.normalize()) & ~times.isna()]):
        raise InputError(
            f"Column {column.name!r} holds {inexact[0]}, but was trained as dates. Cast it to dates."
        )
    return pa.array(times).cast(pa.date32()).to_pandas().to_numpy()


def _spans(values: Array, column: Column) -> Array:
    """Periods and durations, also from their text. A bare number has no unit."""
    if values.dtype.kind in "fiub" and not pd.isna(values).all():
        raise _wrong_type(values, column, str(column.dtype))
    try:
        spans = pd.Series(_with_nulls(values, "none") if _is_text(values) else values)
        return (
            (pd.to_timedelta(spans) if column.pandas_dtype.kind == "m" else spans)
            .astype(column.pandas_dtype)
            .array
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Column {column.name!r} was trained as {column.dtype}: {error}. Cast it."
        ) from error


def _times_of_day(values: Array, column: Column) -> np.ndarray:
    cells = _with_nulls(values, "none")
    try:
        return np.array([datetime.time.fromisoformat(c) if isinstance(c, str) else c for c in cells], object)
    except ValueError as error:
        raise InputError(
            f"Column {column.name!r} was trained as times of day: {error}. Write them as 09:30:00."
        ) from error


def _is_vector(cell: Any) -> bool:
    """Spark ML's vectors, which ``spark_udf`` hands over as the fields of their struct."""
    return hasattr(cell, "toArray") or (
        isinstance(cell, dict) and cell.keys() == {"type", "size", "indices", "values"}
    )


def _dense(cell: Any) -> Any:
    if not isinstance(cell, dict):
        return cell.toArray() if hasattr(cell, "toArray") else cell
    if cell["type"] == 1:  # dense
        return np.asarray(cell["values"], np.float64)
    dense = np.zeros(int(cell["size"]))
    dense[np.asarray(cell["indices"], np.intp)] = cell["values"]
    return dense


def dense_vectors(values: Array) -> Array:
    """A column of Spark ML's vectors as one of NumPy arrays. Any other column stays as it is."""
    present = (cell for cell in values if not (pd.api.types.is_scalar(cell) and pd.isna(cell)))
    if values.dtype == object and _is_vector(next(present, None)):
        return np.fromiter(map(_dense, values), object, len(values))
    return values


def to_cells(values: Array, column: Column) -> Array:
    """An array column as users' code gets it: a NumPy array in each row."""
    if isinstance(values.dtype, pd.ArrowDtype) and is_list(values.dtype.pyarrow_dtype):
        values = pa.array(values).to_numpy(zero_copy_only=False)
    if column.type != "array" or not column.dtype:
        return values

    def convert(cell: Any) -> np.ndarray | None:
        if not np.ndim(cell):
            return None
        given = np.asarray(cell)
        given = given.astype(np.float64) if given.dtype == object else given  # None becomes NaN
        with np.errstate(invalid="ignore"):
            converted = given.astype(column.dtype)
        return converted if converted.dtype.kind == "f" or np.array_equal(converted, given) else given

    return np.fromiter(map(convert, values), object, len(values))


def spread(values: Array, column: Column) -> np.ndarray:
    """An array column as (elements, rows). A null array is all NaN."""
    try:
        lists = one_chunk(pa.array(values, from_pandas=True)).cast(pa.large_list(pa.float64()))
    except pa.ArrowException as error:
        raise InputError(
            f"Column {column.name!r} must hold flat arrays of numbers: {error}. Cast it."
        ) from error
    lengths = lists.value_lengths().drop_null().to_numpy()
    if (others := lengths[lengths != column.width]).size:
        raise InputError(
            f"Column {column.name!r} must hold arrays of {column.width} values, but one has {others[0]}. "
            "Pad or drop those rows."
        )
    matrix = np.full((column.width or 0, len(lists)), np.nan, column.parts[0].pandas_dtype)
    elements = lists.flatten().to_numpy(zero_copy_only=False)
    matrix[:, np.array(lists.is_valid())] = elements.reshape(len(lengths), len(matrix)).T
    return matrix


def _unrecorded(values: Array, column: Column) -> Array:
    """A column of models that were packed without an example. Only what interfaces add is undone."""
    if column.null and _is_text(values):
        return _with_nulls(values, column.null)
    if values.dtype == object:
        is_numbers = pd.api.types.infer_dtype(values) in _NUMBERS
        values = _unboxed(values) if is_numbers else dense_vectors(values)
    return (
        narrow(values, column, fits=True)
        if isinstance(values, _MASKED) and not values.isna().any()
        else values
    )


_BY_TYPE: dict[str, Callable[[Array, Column], Array]] = {
    "string": _text,
    "category": _categories,
    "timestamp": _timestamps,
    "instant": _timestamps,
    "date": _dates,
    "time": _times_of_day,
    "span": _spans,
    "array": lambda values, column: dense_vectors(values),
    "any": _unrecorded,
}
