"""The choice of HOME, and settings that follow a job. tests/clusters runs both on real executors."""

import os
import subprocess
from pathlib import Path
from unittest import mock

import boto3
import pytest
from mlflow.utils.credentials import read_mlflow_creds

from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.storage import environment
from mlflow_spark_groups.storage.environment import HOME_SETTING, applied, forwarded_settings, prepare_home

pytestmark = pytest.mark.core


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "YARN_HOME", str(tmp_path / "hadoop-yarn"))
    monkeypatch.setattr(environment, "_changes", {})
    monkeypatch.setattr(environment, "_account_home", lambda: str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with mock.patch.dict(os.environ, HOME=str(tmp_path / "missing")):
        yield


def test_a_good_home_is_left_alone(tmp_path):
    os.environ["HOME"] = str(tmp_path)
    (tmp_path / "hadoop-yarn").mkdir()
    before = dict(os.environ)
    prepare_home()
    assert dict(os.environ) == before


def test_yarn_s_folder_is_preferred(tmp_path):
    (tmp_path / "hadoop-yarn").mkdir()
    prepare_home()
    subprocess.run(["sh", "-c", "touch ~/made"], check=True)
    assert (tmp_path / "hadoop-yarn" / "made").exists()


@pytest.mark.parametrize("unset", [False, True])
def test_otherwise_a_private_folder_serves(unset, tmp_path):
    if unset:
        del os.environ["HOME"]
    prepare_home()
    home = Path.home()
    (home / "kept").touch()
    prepare_home()
    assert (Path.home() / "kept").exists()
    assert home.is_relative_to(tmp_path) and home.parent.stat().st_mode & 0o077 == 0


def test_one_job_s_setting_does_not_reach_the_next(tmp_path):
    homes = []
    for settings in ({HOME_SETTING: str(tmp_path / "chosen")}, {}, {HOME_SETTING: "off"}):
        with applied(settings):
            prepare_home()
            homes.append(Path.home())
    assert homes[0] == tmp_path / "chosen" and homes[0].is_dir()
    assert homes[1].name == "home"
    assert homes[2] == tmp_path / "missing"


def test_a_setting_that_cannot_be_written_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    os.environ[HOME_SETTING] = str(tmp_path / "file" / "home")
    with pytest.raises(InputError, match=f"{HOME_SETTING} is .*file/home.*cannot write"):
        prepare_home()


def test_credentials_under_the_old_home_are_still_found(tmp_path):
    files = {
        ".aws/credentials": "[default]\naws_access_key_id = old-id\naws_secret_access_key = old-key\n",
        ".mlflow/credentials": "[mlflow]\nmlflow_tracking_username = ann\nmlflow_tracking_password = pw\n",
        ".config/gcloud/application_default_credentials.json": "{}",
        ".netrc": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "GOOGLE_APPLICATION_CREDENTIALS"):
        os.environ.pop(name, None)
    os.environ.update({"HOME": str(tmp_path), HOME_SETTING: str(tmp_path / "new"), "NETRC": "their-own"})
    prepare_home()
    prepare_home()
    assert Path.home() == tmp_path / "new"
    assert boto3.Session().get_credentials().access_key == "old-id"
    assert read_mlflow_creds() == ("ann", "pw")
    assert Path(os.environ["GOOGLE_APPLICATION_CREDENTIALS"]).read_text() == "{}"
    assert os.environ["NETRC"] == "their-own"


def test_only_settings_are_forwarded_and_they_are_undone_after_an_error():
    os.environ.update(MLFLOW_SPARK_GROUPS_X="1", MLFLOW_TRACKING_TOKEN="secret")
    settings = forwarded_settings()
    assert settings["MLFLOW_SPARK_GROUPS_X"] == "1" and settings["MLFLOW_DISABLE_TELEMETRY"] == "true"
    assert "secret" not in str(settings)
    before = dict(os.environ)
    with pytest.raises(ZeroDivisionError), applied({"MLFLOW_SPARK_GROUPS_X": "0", "NEW": "1"}):
        int(os.environ["NEW"]) / int(os.environ["MLFLOW_SPARK_GROUPS_X"])
    assert dict(os.environ) == before
