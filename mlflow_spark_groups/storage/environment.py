"""The environment of a Spark executor: a usable HOME, and the driver's settings."""

import configparser
import os
import pwd
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mlflow_spark_groups.bootstrap import private_folder
from mlflow_spark_groups.errors import InputError

HOME_SETTING = "MLFLOW_SPARK_GROUPS_HOME"
YARN_HOME = "/var/lib/hadoop-yarn"

_MLFLOW_SETTINGS = (
    "MLFLOW_ALLOW_MODEL_CODE_EXECUTION",
    "MLFLOW_ALLOW_PICKLE_DESERIALIZATION",
    "MLFLOW_DISABLE_TELEMETRY",
)
# Files that libraries read from HOME, by the variable that says where else they are. Folders such as
# CLOUDSDK_CONFIG are left out: tools write into them, and the old HOME is not writable.
_CREDENTIALS = {
    "AWS_SHARED_CREDENTIALS_FILE": ".aws/credentials",
    "AWS_CONFIG_FILE": ".aws/config",
    "BOTO_CONFIG": ".boto",
    "DATABRICKS_CONFIG_FILE": ".databrickscfg",
    "GOOGLE_APPLICATION_CREDENTIALS": ".config/gcloud/application_default_credentials.json",
    "KUBECONFIG": ".kube/config",
    "NETRC": ".netrc",
}

_lock = threading.Lock()
_changes: dict[str, tuple[str | None, str]] = {}  # each variable's value before and after prepare_home


def prepare_home() -> None:
    """Give this process, and those it starts, a HOME that it can write.

    A writable HOME is left alone. ``MLFLOW_SPARK_GROUPS_HOME`` names a folder to use in any case, or is
    ``off``. Each call decides anew from the original HOME, as a reused worker serves several jobs.
    """
    with _lock:
        original: dict[str, str | None] = dict(os.environ)
        original |= {name: old for name, (old, new) in _changes.items() if os.environ.get(name) == new}
        old_home = original.get("HOME")
        home = _choose_home(old_home)
        wanted = {"HOME": home} if home else {}
        if home:
            found = _credentials(Path(old_home or _account_home()))
            wanted |= {name: value for name, value in found.items() if not original.get(name)}
        _update({name: original.get(name) for name in _changes} | wanted)
        _changes.clear()
        _changes.update({name: (original.get(name), value) for name, value in wanted.items()})


def _choose_home(home: str | None) -> str | None:
    setting = os.environ.get(HOME_SETTING)
    if setting == "off":
        return None
    if setting:
        with suppress(OSError):
            os.makedirs(setting, mode=0o700, exist_ok=True)
        if not _writable(setting):
            raise InputError(
                f"{HOME_SETTING} is {setting!r}, which user {os.getuid()} cannot write on "
                f"{os.uname().nodename}. Name a folder that every executor can write, or unset it."
            )
        return os.path.abspath(setting)
    if home and _writable(home):
        return None
    if _writable(YARN_HOME):
        return YARN_HOME
    scratch_home = private_folder() / "home"
    scratch_home.mkdir(exist_ok=True)
    return str(scratch_home)


def _writable(folder: str) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)


def _account_home() -> str:
    """Where libraries look while HOME is unset. A container's user may have no account."""
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return "/"


def _credentials(home: Path) -> dict[str, str]:
    found = {name: str(home / file) for name, file in _CREDENTIALS.items() if os.access(home / file, os.R_OK)}
    # No variable points MLflow to another credentials file, so pass on the login that the file holds.
    login = configparser.ConfigParser()
    with suppress(configparser.Error):  # the error's message would quote the password
        login.read(home / ".mlflow" / "credentials")
        for name in ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"):
            found[name] = login.get("mlflow", name)
    return found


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
        _update(before)


def _update(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
