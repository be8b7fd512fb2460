"""pandas and Spark behind one interface, `engine.Engine`."""

from __future__ import annotations

from mlflow_spark_groups.engines.engine import Engine, Frame


def engine_for(df: Frame) -> Engine:
    # Scoring imports this package too, in environments that lack training's dependencies.
    from mlflow_spark_groups.engines.pandas import PandasEngine
    from mlflow_spark_groups.engines.spark.dataframes import is_spark
    from mlflow_spark_groups.engines.spark.engine import SparkEngine

    return SparkEngine(df) if is_spark(df) else PandasEngine(df)
