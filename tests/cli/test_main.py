"""What all commands share: help and errors."""

import subprocess
import sys

import pytest

from mlflow_spark_groups.cli import main
from tests.cli.commands import ROLES

pytestmark = pytest.mark.usefixtures("experiment")


def test_help_has_examples_and_imports_nothing_heavy(cli):
    for name in main.commands:
        assert f"mlflow-spark-groups {name} " in cli(name, "--help").partition("Example")[2]
    script = "import sys, mlflow_spark_groups.cli; print({'mlflow', 'numpy', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "absent.csv", *ROLES), "There is no file or folder"),
        (("train", "sales.csv", *ROLES, "--estimator", "Rigde"), "Cannot find the estimator 'Rigde'"),
        (("train", "sales.csv", *ROLES, "--estimator", "Ridge(alfa=1)"), "alfa"),
        (("train", "sales.csv", *ROLES, "--estimator", "Ridge(alpha=open('x'))"), "name=literal"),
        (("train", "sales.csv", *ROLES, "--estimator", "os.getcwd()"), "has no fit method"),
        (("train", "sales.csv", *ROLES, "--gate", "r2 > 0"), "test_size"),
        (("inspect", "models:/absent/1"), "absent"),
        (("predict", "model", "sales.csv", "-o", "out.xlsx"), ".csv or .parquet"),
    ],
)
def test_an_error_is_one_message(cli, sales, arguments, message):
    (line,) = cli(*arguments, exit_code=1).splitlines()
    assert line.startswith("Error: ") and message in line
