"""What the package raises and warns of."""

import inspect
import warnings
from importlib import import_module
from types import ModuleType


class GroupsError(Exception):
    """Base of the errors that this package raises."""


class InputError(GroupsError, ValueError):
    """An argument or a column cannot be used as given."""


class UnusableModelError(InputError):
    """What one model showed rules out the whole job, so it does not count as that group's failure."""


class UnknownGroupError(GroupsError, KeyError):
    """No model answers for a key."""

    __str__ = Exception.__str__  # KeyError would wrap the sentence in quotes


class TrainingError(GroupsError, RuntimeError):
    """A training job did not give enough models to keep."""


class SparkJobError(GroupsError, RuntimeError):
    """A Spark job failed, for a reason that is not a model's or a store's."""


class ScoringError(GroupsError, ValueError):
    """A model could not be loaded, or refused its rows."""


class DamagedPackError(GroupsError):
    """A pack's files are missing, altered or of an unknown format."""


class StorageError(GroupsError, OSError):
    """A store could not be read or written."""


class MissingFileError(StorageError, FileNotFoundError):
    """The store answered, and has no such file."""


class AccessError(StorageError, PermissionError):
    """This process has no credentials for the store, or may not do what it asked."""


class MissingExtraError(GroupsError, ImportError):
    """An optional dependency is not installed."""


class GroupsWarning(UserWarning):
    """Something was left out of a result, and the message says what."""


def warn(message: str) -> None:
    """Show a `GroupsWarning` at the user's line, however deep in this package or in MLflow it arises."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("mlflow.", f"{__package__}.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, GroupsWarning, stacklevel=level)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {module}, and {error.name} is not installed. Install the '{extra}' extra: "
            f"pip install '.[{extra}]' in a checkout of mlflow-spark-groups."
        ) from error
