"""Score a 100-2560-2560-2 network on 50,000 rows with Spark.

Run it with `python examples/torch_network.py`; it needs the extras `spark` and `torch`.
"""

import argparse

import mlflow
import numpy as np
import torch
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from torch import nn

import mlflow_spark_groups as sg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=50_000)
rows = parser.parse_args().rows

spark = SparkSession.builder.getOrCreate()
df = spark.range(rows).select(F.array(*(F.randn(i) for i in range(100))).alias("features"))
net = nn.Sequential(nn.Linear(100, 2560), nn.ReLU(), nn.Linear(2560, 2560), nn.ReLU(), nn.Linear(2560, 2))

info = sg.log_model(net, features=["features"])
scored = sg.load_model(info.model_uri).transform(df)
print("Mean of the first output:", scored.agg(F.avg(F.col("prediction")[0])).first()[0])

# The same model through MLflow's own UDF, beside the module itself.
sample = (
    df.limit(5)
    .withColumn("prediction", mlflow.pyfunc.spark_udf(spark, info.model_uri)(F.struct("features")))
    .collect()
)
expected = net(torch.tensor([row.features for row in sample])).detach().numpy()
print("Largest difference from the module:", np.abs(expected - [row.prediction for row in sample]).max())
