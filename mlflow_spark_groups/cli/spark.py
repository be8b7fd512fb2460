"""Start Spark for a command, and hand it the rows."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING
from urllib.parse import unquote

import pyarrow as pa

from mlflow_spark_groups.cli.cells import Sheet
from mlflow_spark_groups.cli.files import to_pandas
from mlflow_spark_groups.columns.names import quoted
from mlflow_spark_groups.errors import InputError, import_extra
from mlflow_spark_groups.storage.redaction import redact

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


@contextmanager
def spark_session() -> Iterator[SparkSession]:
    """The session that Spark's own settings describe: local, unless they name a cluster."""
    sessions = import_extra("pyspark.sql", "spark").SparkSession
    if running := sessions.getActiveSession():
        yield running
        return
    if not (os.environ.get("JAVA_HOME") or os.environ.get("SPARK_REMOTE") or shutil.which("java")):
        raise InputError("Spark needs Java, and none was found. Install a JDK, version 17, or set JAVA_HOME.")
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    builder = sessions.builder.appName("mlflow-spark-groups")
    with builder.config("spark.ui.showConsoleProgress", "false").getOrCreate() as spark:
        yield spark


def read_parquet(spark: SparkSession, uri: str, order_by: list[str]) -> DataFrame:
    """Every column of every file. Values in folder names are text, except those that order the rows."""
    from pyspark.sql import functions as F

    # Spark would read the folder "store=007" as the number 7.
    spark.conf.set("spark.sql.sources.partitionColumnTypeInference.enabled", "false")
    try:  # without mergeSchema, Spark takes the columns of one file and drops the others
        rows = spark.read.parquet(uri if "://" in uri else f"file://{os.path.abspath(uri)}", mergeSchema=True)
    except Exception as error:  # classic Spark and Spark Connect raise unrelated classes
        if "CANNOT_MERGE_SCHEMAS" not in str(error):
            raise
        schemas = " and ".join(re.findall('"(STRUCT<.*>)"', str(error))[:2])
        raise InputError(
            f"The files of {redact(uri)} differ in a column's type: {schemas}. "
            "Give it one type, or leave out --spark to have it widened."
        ) from error
    for name, kind in rows.dtypes:  # as text, week=10 would sort before week=9
        if name in order_by and kind == "string" and f"/{name}=" in unquote(rows.inputFiles()[0]):
            texts = [text for (text,) in rows.select(quoted(name)).distinct().collect() if text is not None]
            sheet = Sheet(redact(uri), pa.table({name: pa.array(texts, pa.string())}), [name])
            pairs = zip(texts, sheet.order(name).to_pylist(), strict=True)
            rows = rows.withColumn(name, F.create_map(*map(F.lit, chain(*pairs)))[F.col(quoted(name))])
    return rows


def to_spark(spark: SparkSession, table: pa.Table) -> DataFrame:
    """An Arrow table as a Spark DataFrame of the same types. Spark 3.5 takes it only by way of pandas."""
    from pyspark.sql.pandas.types import from_arrow_schema

    spark.conf.set("spark.sql.execution.arrow.pyspark.enabled", "true")
    return spark.createDataFrame(to_pandas(table), from_arrow_schema(table.schema, prefer_timestamp_ntz=True))
