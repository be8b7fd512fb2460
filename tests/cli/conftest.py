import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from mlflow_spark_groups.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in ``tmp_path``. Gives its stdout or, where it is meant to fail, its stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, exit_code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        assert "Traceback" not in result.output
        return result.stderr if exit_code else result.stdout

    return run


@pytest.fixture
def sales(tmp_path):
    """The rows of sales.csv."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"store": ["007", "7", "NA"] * 12, "price": rng.uniform(1, 9, 36).round(2)})
    rows["units"] = (2000 - rows["price"] * np.tile([50, 100, 150], 12) + rng.random(36)).round(2)
    rows.to_csv(tmp_path / "sales.csv", index=False)
    return rows
