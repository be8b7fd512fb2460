"""Private names of MLflow that a flavor needs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import pandas as pd
import yaml
from mlflow import get_registry_uri
from mlflow.models import ModelSignature
from mlflow.models.utils import _save_example
from mlflow.store.artifact.models_artifact_repo import ModelsArtifactRepository
from mlflow.store.artifact.runs_artifact_repo import RunsArtifactRepository
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType
from mlflow.utils import environment
from mlflow.utils.autologging_utils import disable_autologging as disable_autologging

from mlflow_spark_groups.internals.workers import task_context

_NULL_WORDS = [
    "",
    "NA",
    "N/A",
    "#N/A",
    "<NA>",
    "NaN",
    "nan",
    "NULL",
    "null",
    "None",
]  # among numbers or dates
CONDA_FILE, PYTHON_ENV_FILE = "conda.yaml", "python_env.yaml"


def literal(location: str) -> str:
    """MLflow reads percent escapes in an artifact location even if it is a plain path."""
    return unquote(location) if location.startswith("/") else location


def model_location(models_uri: str) -> str:
    return ModelsArtifactRepository.get_underlying_uri(models_uri)


def registry_download(models_uri: str) -> Callable[[str, str], str] | None:
    """For a version in Databricks' registries or Unity Catalog, which hand out files and not a location.

    The function downloads one file, or with "" all, into a folder. Every call reads the same version.
    """
    is_guarded = urlsplit(models_uri).netloc or get_registry_uri().startswith(("databricks", "uc:"))
    version, folder = ModelsArtifactRepository.split_models_uri(models_uri)
    if not is_guarded or ModelsArtifactRepository._is_logged_model_uri(version):
        return None
    repository = ModelsArtifactRepository(version)
    return lambda name, target: repository.download_artifacts(f"{folder}/{name}".strip("/"), target)


def run_location(runs_uri: str) -> str:
    return RunsArtifactRepository.get_underlying_uri(runs_uri)


def save_example(mlflow_model: Any, example: Any, folder: Path) -> None:
    if isinstance(example, pd.DataFrame):  # MLflow's JSON has no decimals
        example = example.astype(
            {n: float for n, v in example.items() if pd.api.types.infer_dtype(v) == "decimal"}
        )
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


class Callers(NamedTuple):
    """What MLflow and Spark know as they load a pack, and do not tell its loader."""

    signature: ModelSignature | None
    is_evaluating: bool  # for ``mlflow.models.evaluate``
    zone: str | None  # in which Spark writes timestamps for this worker


def callers() -> Callers:
    """The package's one look at the call stack. docs/architecture.md says what it buys."""
    signature, is_evaluating, zone = None, False, None
    for frame, _ in walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        is_evaluating |= module.startswith("mlflow.models.evaluation.")
        if module == "mlflow.pyfunc":
            signature = signature or getattr(frame.f_locals.get("model_meta"), "signature", None)
        elif module.startswith(
            "pyspark."
        ):  # Spark 4 keeps the zone in the first place, and 3.5 in the second
            zone = zone or getattr(frame.f_locals.get("runner_conf"), "timezone", None)
            zone = zone or getattr(frame.f_locals.get("self"), "_timezone", None)
    return Callers(signature, is_evaluating, zone)


def take_over_input_checks(signature: Any, text_columns: list[str]) -> None:
    """Called by a loader: have the pyfunc model that MLflow is loading hand its input over as it came.

    MLflow's check refuses types that convert exactly, and passes some columns through a Python loop that costs
    more than scoring them. Its server casts columns, and reads the text "NA" in a CSV body as null.
    """
    if not (signature and signature.inputs and signature.inputs.has_input_names()):
        return
    server: Any = sys.modules.get("mlflow.pyfunc.scoring_server")
    if server is None or task_context():
        signature._is_signature_from_type_hint = True  # which would change how a server reads JSON
        return
    names = signature.inputs.input_names()
    signature.inputs = inputs = Schema([ColSpec(AnyType(), name) for name in names])
    parse_others = server.parse_csv_input

    def parse_csv_input(csv_input: Any, schema: Schema | None = None) -> pd.DataFrame:
        if schema is not inputs:
            return parse_others(csv_input, schema)
        nulls = {name: [""] if name in text_columns else _NULL_WORDS for name in names}
        exactly = {
            "dtype_backend": "numpy_nullable",
            "float_precision": "round_trip",
            "keep_default_na": False,
        }
        return pd.read_csv(csv_input, dtype=dict.fromkeys(text_columns, object), na_values=nulls, **exactly)

    server.parse_csv_input = parse_csv_input
