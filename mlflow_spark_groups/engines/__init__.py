"""pandas and Spark behind one interface, `engine.Engine`."""

from __future__ import annotations

from mlflow_spark_groups.engines.engine import Engine, Frame
from mlflow_spark_groups.engines.pandas import PandasEngine
from mlflow_spark_groups.engines.spark.dataframes import is_spark
from mlflow_spark_groups.engines.spark.engine import SparkEngine


def engine_for(df: Frame) -> Engine:
    return SparkEngine(df) if is_spark(df) else PandasEngine(df)
