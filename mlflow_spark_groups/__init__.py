"""Train one model per group on Spark, keep them all as one MLflow model, and score them fast.

Names load on first use. MLflow imports this package while it registers its artifact repositories, and
Spark workers import it without needing MLflow, so nothing heavy may be imported here.
"""

from importlib import import_module

_HOMES = {
    "train": "api.training",
    "log_model": "api.packing",
    "save_model": "api.packing",
    "load_model": "api.model",
    "GroupedModel": "api.model",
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
