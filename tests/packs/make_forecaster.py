"""Makes the kept pack of a forecaster, in .venv-oldest: ``python -m tests.packs.make_forecaster``."""

import tempfile
from pathlib import Path

import mlflow
import pandas as pd

import mlflow_spark_groups as sg
from tests.forecasting.series import series, train
from tests.packs.make import trim

FOLDER = Path(__file__).with_name("forecaster")
ROWS = series("Oslo", pd.date_range("2020-01-01", periods=30, freq="MS"))


def main():
    from statsforecast.models import SeasonalNaive

    with tempfile.TemporaryDirectory() as scratch:
        mlflow.set_tracking_uri(f"sqlite:///{scratch}/mlflow.db")
        mlflow.set_experiment(experiment_id=mlflow.create_experiment("packs", f"{scratch}/artifacts"))
        sg.save_model(train(ROWS, SeasonalNaive(12), test_size=3, interval=0.9), FOLDER)
    trim(FOLDER)


if __name__ == "__main__":
    main()
