"""What needs a Spark session with MLeap's jars, which the suite's shared session must not have.

``python -m tests.mleap.with_jars tests/mleap/recorded`` renews the bundles that MLeap's own serializer
wrote, each with rows and Spark's answers.
"""

import os
import sys
from pathlib import Path

from pyspark.ml import Pipeline
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.feature import PCA, VectorAssembler
from pyspark.sql import SparkSession

import mlflow_spark_groups as sg
from mlflow_spark_groups.internals.jvm import serialize_with_mleap
from tests.mleap import cases
from tests.support import mleap_jvm


def record(spark, folder):
    for name in list(cases.spark_estimators())[:-2]:
        model, frame = cases.fit_spark(spark, name)
        (path := folder / f"{name}.zip").unlink(missing_ok=True)
        serialize_with_mleap(
            model, model.transform(cases.to_spark(spark, cases.rows())), path, "it is asked for"
        )
        frame.drop(columns=["y", "high", "grade", "word"]).to_parquet(
            folder / f"{name}.parquet", compression="zstd"
        )


def export_other_stage(spark, folder):
    frame = cases.rows()
    stages = [
        VectorAssembler(inputCols=cases.NUMBERS, outputCol="raw"),
        PCA(k=2, inputCol="raw", outputCol="features"),
        LogisticRegression(labelCol="high", maxIter=3),
    ]
    model = Pipeline(stages=stages).fit(df := cases.to_spark(spark, frame))
    scores = sg.export_mleap(model, folder / "pca.zip", data=df, target="high", gate="accuracy > 0.3")
    expected = [row.prediction for row in model.transform(df).collect()]
    frame.assign(expected=expected, accuracy=scores["accuracy"]).to_parquet(folder / "pca.parquet")


if __name__ == "__main__":
    builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
    builder.config("spark.driver.extraClassPath", os.pathsep.join(map(str, mleap_jvm.jars())))
    builder.config("spark.driver.extraJavaOptions", "-XX:TieredStopAtLevel=1")
    with builder.config("spark.sql.shuffle.partitions", "1").getOrCreate() as session:
        (export_other_stage if "--pca" in sys.argv else record)(session, Path(sys.argv[1]).resolve())
