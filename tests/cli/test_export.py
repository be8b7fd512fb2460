"""The export command."""

from pathlib import Path

import pytest

import mlflow_spark_groups as sg
from tests.cli.commands import expected, train

pytestmark = pytest.mark.usefixtures("experiment")


def test_export_to_mleap(cli, sales):
    command = (
        "export",
        train(cli)["model_uri"],
        "out",
        "--format=mleap",
        "--data=sales.csv",
        "--target=units",
    )
    assert "r2" in cli(*command, "--gate", "r2 > 1", exit_code=1)
    assert not list(Path().glob("out/*"))
    cli(*command, "--gate", "r2 > 0.5")
    answers = [sg.load_mleap(path).predict(sales[:1])[0] for path in Path("out").glob("*.zip")]
    assert len(answers) == 3 and pytest.approx(expected(sales)[0]) in answers
