"""The environment of a Spark executor: a usable HOME, and the driver's settings."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mlflow_spark_groups.bootstrap import private_folder

HOME_SETTING = "MLFLOW_SPARK_GROUPS_HOME"
YARN_HOME = "/var/lib/hadoop-yarn"

_MLFLOW_SETTINGS = (
    "MLFLOW_ALLOW_MODEL_CODE_EXECUTION",
    "MLFLOW_ALLOW_PICKLE_DESERIALIZATION",
    "MLFLOW_DISABLE_TELEMETRY",
)
# Where each library looks under HOME for credentials, and the variable that sends it elsewhere.
_CREDENTIALS = {
    "AWS_SHARED_CREDENTIALS_FILE": ".aws/credentials",
    "AWS_CONFIG_FILE": ".aws/config",
    "BOTO_CONFIG": ".boto",
    "CLOUDSDK_CONFIG": ".config/gcloud",
    "DATABRICKS_CONFIG_FILE": ".databrickscfg",
    "NETRC": ".netrc",
}

_lock = threading.Lock()


def prepare_home() -> None:
    """Give this process, and those it starts, a HOME that it can write."""
    with _lock:
        setting, home = os.environ.get(HOME_SETTING, ""), os.environ.get("HOME", "")
        if setting == "off":
            return
        if setting:
            os.makedirs(setting, mode=0o700, exist_ok=True)
            os.environ["HOME"] = setting
        elif not _writable(home):
            own = private_folder() / "home"
            own.mkdir(exist_ok=True)
            os.environ["HOME"] = YARN_HOME if _writable(YARN_HOME) else str(own)


def _writable(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)


def forwarded_settings() -> dict[str, str]:
    """The driver's variables that must also hold on the executors."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith("MLFLOW_SPARK_GROUPS_") or name in _MLFLOW_SETTINGS
    }


@contextmanager
def applied(settings: Mapping[str, str]) -> Iterator[None]:
    """Set variables for a while. Spark reuses its workers, so one job's must not reach the next."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
