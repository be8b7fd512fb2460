"""The columns of a Spark DataFrame, whatever their names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa

from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.columns.keys import canonical
from mlflow_spark_groups.columns.names import locate, quoted
from mlflow_spark_groups.errors import InputError

if TYPE_CHECKING:
    from pyspark.sql import Column as SparkColumn
    from pyspark.sql import DataFrame, SparkSession

# The three-letter zones that Java accepts (java.time.ZoneId.SHORT_IDS).
_JAVA_ZONES = {
    "ACT": "Australia/Darwin", "AET": "Australia/Sydney", "AGT": "America/Argentina/Buenos_Aires",
    "ART": "Africa/Cairo", "AST": "America/Anchorage", "BET": "America/Sao_Paulo", "BST": "Asia/Dhaka",
    "CAT": "Africa/Harare", "CNT": "America/St_Johns", "CST": "America/Chicago", "CTT": "Asia/Shanghai",
    "EAT": "Africa/Addis_Ababa", "ECT": "Europe/Paris", "EST": "-05:00", "HST": "-10:00",
    "IET": "America/Indiana/Indianapolis", "IST": "Asia/Kolkata", "JST": "Asia/Tokyo", "MIT": "Pacific/Apia",
    "MST": "-07:00", "NET": "Asia/Yerevan", "NST": "Pacific/Auckland", "PLT": "Asia/Karachi",
    "PNT": "America/Phoenix", "PRT": "America/Puerto_Rico", "PST": "America/Los_Angeles",
    "SST": "Pacific/Guadalcanal", "VST": "Asia/Ho_Chi_Minh", "UT": "UTC", "Z": "UTC",
}  # fmt: skip


def is_spark(df: object) -> bool:
    """True for a Spark DataFrame and False for a pandas one."""
    if isinstance(df, pd.DataFrame):
        return False
    if type(df).__module__.startswith("pyspark.sql") and hasattr(df, "mapInArrow"):
        return True
    raise InputError(f"Expected a Spark or pandas DataFrame, but got {type(df).__name__}. Convert it to one.")


def column(name: str) -> SparkColumn:
    from pyspark.sql import functions as F

    return F.col(quoted(name))


def setting(spark: SparkSession, name: str) -> str:
    """A setting's value, or "" if the session refuses to tell, as Databricks serverless does for most."""
    from pyspark.errors import PySparkException

    try:
        return str(spark.conf.get(name))
    except PySparkException:
        return ""


def ignores_case(df: DataFrame) -> bool:
    from pyspark.errors import AnalysisException

    if sensitive := setting(df.sparkSession, "spark.sql.caseSensitive"):
        return sensitive.lower() != "true"
    try:
        return bool(df.sparkSession.range(0).select("ID").columns)  # its one column is named "id"
    except AnalysisException:
        return False


def _session_zone(spark: SparkSession) -> str:
    return (
        setting(spark, "spark.sql.session.timeZone") or spark.sql("SELECT current_timezone()").collect()[0][0]
    )


def python_zone(zone: str) -> str:
    """A session's time zone under a name that Python knows."""
    if offset := re.fullmatch(r"(?:GMT|UTC|UT)?([+-])(\d\d?)(?::?(\d\d?))?(?::?00)?", zone):
        return f"{offset[1]}{int(offset[2]):02}:{int(offset[3] or 0):02}"
    return _JAVA_ZONES.get(zone, zone)


def named(arrays: Sequence[pa.Array], kinds: Mapping[str, pa.DataType]) -> pa.RecordBatch:
    """The arrays that Spark sent as a batch, with timestamps in the zone that `arrow_type` gave."""
    pairs = zip(arrays, kinds.values(), strict=True)
    return pa.record_batch(
        [a.cast(kind) if getattr(kind, "tz", None) else a for a, kind in pairs], list(kinds)
    )


def _declared(df: DataFrame, name: str) -> Any:
    """The Spark type of a column, which Spark may know in another letter case."""
    schema = df.schema
    return schema[
        name if name in schema.names else locate([name], schema.names, ignore_case=True)[0]
    ].dataType


def _is_vector(df: DataFrame, name: str) -> bool:
    return type(_declared(df, name)).__name__ == "VectorUDT"


def arrow_type(df: DataFrame, name: str) -> pa.DataType:
    from pyspark.sql.pandas.types import to_arrow_type

    declared = _declared(df, name)
    if _is_vector(df, name):
        return pa.list_(pa.float64())
    if declared.typeName() == "timestamp":
        return pa.timestamp("us", python_zone(_session_zone(df.sparkSession)))
    try:
        return to_arrow_type(declared)
    except (TypeError, AssertionError) as error:
        raise InputError(
            f"Column {name!r} has the type {declared.simpleString()}, which models cannot be given. Cast it."
        ) from error


def value_column(df: DataFrame, name: str) -> SparkColumn:
    """The column in a form that Arrow carries."""
    if _is_vector(df, name):
        from pyspark.ml.functions import vector_to_array

        return vector_to_array(column(name))
    return column(name)


def value_argument(df: DataFrame, name: str) -> SparkColumn | str:
    """`value_column`, as a name where that will do: PySpark 4 takes 5 ms to make a Column."""
    return value_column(df, name) if _is_vector(df, name) else quoted(name)


def key_column(df: DataFrame, name: str) -> SparkColumn:
    """The column in a form in which Spark's idea of equal keys is ours."""
    from pyspark.sql import functions as F

    kind, key = arrow_type(df, name), column(name)
    if pa.types.is_floating(kind):
        # NaN is null; -0.0 is 0.0.
        return F.when(~F.isnan(key), key + F.lit(0).cast(_declared(df, name)))
    return key.cast("string") if pa.types.is_string(kind) else key  # the cast drops a collation


def collectable_key(df: DataFrame, key: Column) -> SparkColumn:
    """A key for ``collect``, which would give a timestamp in the driver's local time, where an hour repeats."""
    from pyspark.sql import functions as F

    return F.unix_micros(column(key.name)) if key.type == "instant" else key_column(df, key.name)


def collected_key(values: Sequence[object], key: Column) -> pa.Array:
    return canonical(pa.array(values, key.arrow if key.type == "instant" else None), key)
