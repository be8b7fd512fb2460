import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    "command", [["torch_network.py", "--rows", "600"], ["embeddings/score.py"]], ids=lambda c: c[0]
)
def test_the_example_agrees_with_its_module(command, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    done = subprocess.run(
        [sys.executable, EXAMPLES / command[0], *command[1:]], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert float(re.search(r"Largest difference from the module: (\S+)", done.stdout)[1]) < 1e-5
