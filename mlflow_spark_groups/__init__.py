"""Train one model per group on Spark, keep them all as one MLflow model, and score them fast.

Names load on first use. MLflow imports this package while it registers its artifact repositories, and
Spark workers import it without needing MLflow, so nothing heavy may be imported here.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # for type checkers and editors, which do not follow `__getattr__`
    from mlflow_spark_groups.api.evaluation import compare as compare
    from mlflow_spark_groups.api.evaluation import evaluate as evaluate
    from mlflow_spark_groups.api.joblib_folders import export_joblib as export_joblib
    from mlflow_spark_groups.api.joblib_folders import read_joblib as read_joblib
    from mlflow_spark_groups.api.log_model import log_model as log_model
    from mlflow_spark_groups.api.log_model import save_model as save_model
    from mlflow_spark_groups.api.mleap import export_mleap as export_mleap
    from mlflow_spark_groups.api.mleap import load_mleap as load_mleap
    from mlflow_spark_groups.api.model import GroupedModel as GroupedModel
    from mlflow_spark_groups.api.model import load_model as load_model
    from mlflow_spark_groups.api.training import train as train
    from mlflow_spark_groups.api.verification import verify as verify
    from mlflow_spark_groups.errors import GroupsError as GroupsError
    from mlflow_spark_groups.errors import GroupsWarning as GroupsWarning
    from mlflow_spark_groups.flavor.mlmodel import FLAVOR_NAME as FLAVOR_NAME
    from mlflow_spark_groups.flavor.requirements import get_default_conda_env as get_default_conda_env
    from mlflow_spark_groups.flavor.requirements import (
        get_default_pip_requirements as get_default_pip_requirements,
    )

_HOMES = {
    "train": "api.training",
    "log_model": "api.log_model",
    "save_model": "api.log_model",
    "load_model": "api.model",
    "GroupedModel": "api.model",
    "evaluate": "api.evaluation",
    "compare": "api.evaluation",
    "verify": "api.verification",
    "read_joblib": "api.joblib_folders",
    "export_joblib": "api.joblib_folders",
    "export_mleap": "api.mleap",
    "load_mleap": "api.mleap",
    "FLAVOR_NAME": "flavor.mlmodel",
    "get_default_pip_requirements": "flavor.requirements",
    "get_default_conda_env": "flavor.requirements",
    "GroupsError": "errors",
    "GroupsWarning": "errors",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
