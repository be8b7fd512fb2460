"""Sales from advertising budgets: a Spark ML forest that becomes an MLeap bundle only if it is good enough.

Cross-validates the forest, uploads its bundle if the held-out rows pass the gate, loads the bundle back
and scores with it, without Spark.
"""

import argparse
import os
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.regression import RandomForestRegressor
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import SparkSession

import mlflow_spark_groups as sg

FEATURES = ["TV", "Radio", "Newspaper"]
TARGET = "Sales"


def made_up_markets():
    random = np.random.default_rng(0)
    markets = pd.DataFrame(random.uniform(0, [300, 50, 110], (200, 3)), columns=FEATURES)
    markets[TARGET] = 3 + markets.TV * (0.03 + 0.001 * markets.Radio) + random.normal(0, 0.7, 200)
    return markets.round(1)


def fit(spark, markets):
    """The cross-validated forest, and the fifth of the rows that it has not seen."""
    test = markets.sample(frac=0.2, random_state=0)
    training = spark.createDataFrame(markets.drop(test.index)).coalesce(1)

    forest = RandomForestRegressor(labelCol=TARGET, numTrees=30, maxDepth=3, seed=0)
    model = CrossValidator(
        estimator=Pipeline(stages=[VectorAssembler(inputCols=FEATURES, outputCol="features"), forest]),
        estimatorParamMaps=ParamGridBuilder()
        .addGrid(forest.featureSubsetStrategy, ["onethird", "all"])
        .build(),
        evaluator=RegressionEvaluator(labelCol=TARGET, metricName="r2"),
        numFolds=3,
        seed=0,
    ).fit(training)
    return model, test


def export(model, test, uri, gate):
    scores = sg.export_mleap(model, uri, data=test, target=TARGET, gate=gate)
    print(f"R2 is {scores['r2']:.3f} and RMSE {scores['rmse']:.3f}, which passes {gate}. Uploaded {uri}")

    bundle = sg.load_mleap(uri)
    print(test.assign(prediction=bundle.predict(test)).head().round(1).to_string(index=False))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", help=f"a CSV with {', '.join(FEATURES)} and {TARGET}; default: made-up rows"
    )
    parser.add_argument(
        "--uri", default="quickstart-output/advertising.zip", help="a path, s3:// or gs:// URI"
    )
    parser.add_argument("--gate", default="r2 > 0.75", help="default: %(default)s")
    options = parser.parse_args()
    markets = pd.read_csv(options.data, usecols=[*FEATURES, TARGET]) if options.data else made_up_markets()

    if "MLFLOW_TRACKING_URI" not in os.environ:
        output = Path("quickstart-output").resolve()
        output.mkdir(exist_ok=True)
        mlflow.set_tracking_uri(f"sqlite:///{output}/mlflow.db")
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    builder = SparkSession.builder.master("local[*]").config("spark.ui.showConsoleProgress", "false")
    try:
        with builder.config("spark.ui.enabled", "false").getOrCreate() as spark, mlflow.start_run():
            export(*fit(spark, markets), options.uri, options.gate)
    except sg.GroupsError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
