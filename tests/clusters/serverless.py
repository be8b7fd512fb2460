"""Jobs for a Spark Connect client that refuses what Databricks serverless does: caching, and telling its settings."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pandas as pd
from pyspark.errors import AnalysisException

from mlflow_spark_groups.engines.spark import dataframes, pack_copies
from mlflow_spark_groups.pack import process_memory
from tests.clusters import jobs


@contextmanager
def refusals(spark):
    def get(self, key, *default):
        if default:
            return default[0]
        raise AnalysisException(f"[CONFIG_NOT_AVAILABLE] Configuration {key} is not available.")

    no_caching = AnalysisException("[NOT_SUPPORTED_WITH_SERVERLESS] PERSIST TABLE is not supported.")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(type(spark.conf), "get", get))
        for name in ("persist", "cache", "unpersist", "checkpoint", "localCheckpoint"):
            stack.enter_context(
                mock.patch.object(type(spark.range(0)), name, side_effect=no_caching, create=True)
            )
        yield


def main_job(spark, experiment, through_udf):
    with refusals(spark):
        return jobs.main_job(spark, experiment, jobs.Homely(), through_udf)


def hidden_settings(spark, case_sensitive, zone):
    """Whether the package takes the session to ignore case, and the zone that it gives a timestamp."""
    settings = {"spark.sql.caseSensitive": case_sensitive, "spark.sql.session.timeZone": zone}
    df = spark.createDataFrame(pd.DataFrame({"at": [pd.Timestamp("2024-01-01", tz="UTC")]}))
    with ExitStack() as stack:
        for name, value in settings.items():
            stack.callback(spark.conf.set, name, spark.conf.get(name))
            spark.conf.set(name, value)
        with refusals(spark):
            return dataframes.ignores_case(df), dataframes.arrow_type(df, "at").tz


def fit_with_a_small_driver(spark, sizes):
    with mock.patch.object(process_memory, "limit", return_value=400 << 20):
        return [pack_copies.fits_in_cache(spark, size) for size in sizes]
