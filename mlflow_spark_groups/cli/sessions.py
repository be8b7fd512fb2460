"""Start Spark for a command."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlflow_spark_groups.errors import InputError, import_extra

_GUESS_FOLDER_TYPES = "spark.sql.sources.partitionColumnTypeInference.enabled"


@contextmanager
def spark_session() -> Iterator[Any]:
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


def read_parquet(spark: Any, uri: str) -> Any:
    spark.conf.set(_GUESS_FOLDER_TYPES, "false")  # or the folder "store=007" is read as the number 7
    return spark.read.parquet(uri if "://" in uri else f"file://{os.path.abspath(uri)}")


def to_spark(spark: Any, table: Any) -> Any:
    """An Arrow table as a Spark DataFrame of the same types. Spark 3.5 takes it only by way of pandas."""
    from pyspark.sql.pandas.types import from_arrow_schema

    from mlflow_spark_groups.cli.files import to_pandas

    spark.conf.set("spark.sql.execution.arrow.pyspark.enabled", "true")
    return spark.createDataFrame(to_pandas(table), from_arrow_schema(table.schema, prefer_timestamp_ntz=True))
