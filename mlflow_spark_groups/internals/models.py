"""Private names of MLflow that a flavor needs."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from pathlib import Path
from traceback import walk_stack
from typing import Any
from urllib.parse import unquote

import yaml
from mlflow.models.utils import _save_example
from mlflow.store.artifact.models_artifact_repo import ModelsArtifactRepository
from mlflow.store.artifact.runs_artifact_repo import RunsArtifactRepository
from mlflow.utils import environment
from mlflow.utils.autologging_utils import disable_autologging

CONDA_FILE, PYTHON_ENV_FILE = "conda.yaml", "python_env.yaml"


def no_autologging() -> AbstractContextManager[None]:
    return disable_autologging()


def literal(location: str) -> str:
    """MLflow reads percent escapes in an artifact location even if it is a plain path."""
    return unquote(location) if location.startswith("/") else location


def model_location(models_uri: str) -> str:
    return ModelsArtifactRepository.get_underlying_uri(models_uri)


def run_location(runs_uri: str) -> str:
    return RunsArtifactRepository.get_underlying_uri(runs_uri)


def save_example(mlflow_model: Any, example: Any, folder: Path) -> None:
    _save_example(mlflow_model, example, str(folder))


def conda_environment(requirements: list[str]) -> dict[str, Any]:
    return environment._mlflow_conda_env(additional_pip_deps=requirements, install_mlflow=False)


def write_environment(folder: Path, defaults: list[str], conda_env: Any, pip: Any, extra_pip: Any) -> None:
    """Write the files from which MLflow rebuilds a model's environment."""
    if conda_env is None:
        conda_env, requirements, constraints = environment._process_pip_requirements(defaults, pip, extra_pip)
    else:
        conda_env, requirements, constraints = environment._process_conda_env(conda_env)
    (folder / CONDA_FILE).write_text(yaml.safe_dump(conda_env), encoding="utf-8")
    (folder / "requirements.txt").write_text("\n".join(requirements), encoding="utf-8")
    if constraints:
        (folder / "constraints.txt").write_text("\n".join(constraints), encoding="utf-8")
    environment._PythonEnv.current().to_yaml(str(folder / PYTHON_ENV_FILE))


def is_serving() -> bool:
    return "mlflow.pyfunc.scoring_server.app" in sys.modules


def is_evaluating() -> bool:
    """Whether ``mlflow.models.evaluate`` is among the callers."""
    return any(
        frame.f_globals.get("__name__", "").startswith("mlflow.models.evaluation.")
        for frame, _ in walk_stack(None)
    )


def skip_input_check() -> None:
    """Called by a loader: have the pyfunc model that MLflow is loading hand its input over unchecked.

    The check passes some columns through a Python loop, and costs more than scoring them. If MLflow
    changes, the check just stays.
    """
    for frame, _ in walk_stack(None):
        if frame.f_globals.get("__name__") == "mlflow.pyfunc" and frame.f_code.co_name == "load_model":
            if signature := getattr(frame.f_locals.get("model_meta"), "signature", None):
                signature._is_signature_from_type_hint = True
            return
