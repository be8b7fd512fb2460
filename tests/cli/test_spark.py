"""Training with --spark."""

from pathlib import Path

import numpy as np
import pytest

import mlflow_spark_groups as sg
from tests.cli.commands import ROLES, expected, train

pytestmark = pytest.mark.usefixtures("experiment")


@pytest.mark.core
@pytest.mark.parametrize("data", ["sales.csv", "sales.parquet"])
def test_train_on_spark(cli, sales, spark, data):
    sales.to_parquet("sales.parquet", index=False)
    model = sg.load_model(train(cli, "--spark", data=data)["model_uri"])
    np.testing.assert_allclose(model.predict(sales), expected(sales))


def test_spark_reads_every_column_of_a_folder_or_refuses(cli, sales, spark):
    Path("parts").mkdir()
    sales[:18].to_parquet("parts/0.parquet", index=False)
    sales[18:].assign(promo=1.0).to_parquet("parts/1.parquet", index=False)
    assert train(cli, "--spark", data="parts", estimator="DummyRegressor")["features"] == ["price", "promo"]
    sales[:18].astype({"price": "float32"}).to_parquet("parts/0.parquet", index=False)
    message = cli("train", "parts", *ROLES, "--spark", exit_code=1)
    assert "price: FLOAT" in message and "price: DOUBLE" in message and "leave out --spark" in message


def test_spark_orders_the_weeks_in_folder_names_as_numbers(cli, sales, spark):
    sales["week"] = np.repeat(np.arange(1, 13), 3)
    sales.to_parquet("weeks", partition_cols=["week"], index=False)
    options = ("--spark", "--order-by", "week", "--test-size", 0.25)
    model = sg.load_model(train(cli, *options, data="weeks")["model_uri"])
    np.testing.assert_allclose(model.predict(sales[:27]), expected(sales[:27]))
