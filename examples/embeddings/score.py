"""Score an embedding model whose class is in a local module. Executors need not have that module.

Run it with `python examples/embeddings/score.py`; it needs the extras `spark` and `torch`.
"""

import ratings
import torch
from pyspark.sql import SparkSession

import mlflow_spark_groups as sg

spark = SparkSession.builder.getOrCreate()
pairs = spark.range(10_000).selectExpr("id % 100 as user", "id div 100 as item")
net = ratings.Ratings(users=100, items=100)

# The columns are named after the parameters of `predict`, so each goes to its own.
info = sg.log_model(net, features=["user", "item"], method="predict", code_paths=[ratings.__file__])
scored = sg.load_model(info.model_uri).transform(pairs).toPandas()
print(scored.head())

expected = net.predict(torch.tensor(scored["user"]), torch.tensor(scored["item"])).detach().numpy()
print("Largest difference from the module:", (scored["prediction"] - expected).abs().max())
