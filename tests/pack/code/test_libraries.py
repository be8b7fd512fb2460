"""Libraries are told from the user's code by their metadata, and both count in a job's fingerprint."""

import json
import os
import subprocess
import sys

import pytest

from mlflow_spark_groups.pack.code import libraries
from mlflow_spark_groups.training.fingerprints import digest

pytestmark = pytest.mark.core


def install(folder, version="1.0", origin=None):
    """What ``pip install --target`` leaves beside the module ``pricing``."""
    info = folder / f"shop_pricing-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: shop-pricing\nVersion: {version}\n")
    (info / "RECORD").write_text("pricing.py,,\n")
    if origin:
        (info / "direct_url.json").write_text(json.dumps({"url": origin.as_uri(), "dir_info": {}}))


@pytest.mark.parametrize("name", ["json", "sys", "os.path", "sklearn.tree", "numpy", "yaml", "pyspark"])
def test_installed_modules_are_libraries(name):
    assert libraries.is_library(name)


def test_a_library_in_any_folder_is_pinned(write_module):
    install(write_module.folder)
    write_module("pricing", "")
    write_module("neighbour", "")
    assert libraries.versions(["pricing", "neighbour", "json"]) == {"shop-pricing": "1.0"}
    assert not any(map(libraries.is_library, ["neighbour", "__main__", "no_such_module"]))


def test_a_project_installed_from_its_folder_is_the_users_code(write_module, tmp_path):
    install(write_module.folder, origin=tmp_path)
    write_module("pricing", "")
    assert not libraries.is_library("pricing")


def test_an_editable_project_is_the_users_code(write_module):
    (write_module.folder / "pricing.egg-info").mkdir()
    (write_module.folder / "pricing.egg-info" / "top_level.txt").write_text("pricing\n")
    write_module("pricing", "")
    assert not libraries.is_library("pricing")


def test_the_fingerprint_follows_a_librarys_version_and_nothing_incidental(tmp_path):
    script = """
import dataclasses, functools, pricing
from mlflow_spark_groups.training.fingerprints import digest
@dataclasses.dataclass
class Model:
    names: frozenset = frozenset({"a", "b", "c", "d"})
@functools.cache
def level(): return pricing.level() in {"e", "f", "g"}
print(digest(lambda rows: (Model(), level())))
"""
    found = []
    for seed, version in enumerate(["1.0", "1.0", "2.0"]):
        install(folder := tmp_path / str(seed), version)
        (folder / "pricing.py").write_text("def level(): return 1")
        settings = os.environ | {"PYTHONHASHSEED": str(seed)}
        found.append(subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=settings))
    assert found[0] == found[1] != found[2]


def test_the_fingerprint_follows_wrapped_helpers_and_not_unread_settings(write_module):
    def fingerprint(level, other):
        write_module(
            "helpers", f"import functools\nOTHER = {other}\n@functools.cache\ndef level(): return {level}"
        )
        return digest(write_module("fitting", "def fit(rows):\n import helpers\n return helpers.level()").fit)

    assert fingerprint(1, 1) == fingerprint(1, 2) != fingerprint(2, 1)
