"""Make this package importable where it is not installed.

This file travels alone, so it imports only the standard library. Every logged model holds a copy as its
pyfunc loader, and Spark tasks carry it by value.
"""

import bz2
import hashlib
import importlib
import importlib.util
import io
import os
import shutil
import stat
import sys
import tempfile
import zipfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

PACKAGE = "mlflow_spark_groups"
PACKAGE_ARCHIVE = f"code/{PACKAGE}.zip.bz2"


def private_folder() -> Path:
    """A folder in this machine's scratch space that only the present user can read or write."""
    folder = Path(tempfile.gettempdir(), f"mlflow-spark-groups-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    facts = folder.lstat()
    if stat.S_ISDIR(facts.st_mode) and facts.st_uid == os.getuid() and not facts.st_mode & 0o077:
        return folder
    # Someone else made it, and code is imported from here.
    return Path(tempfile.mkdtemp(prefix="mlflow-spark-groups-"))


def unpack(archive: bytes) -> Path:
    """Extract a zip of Python code, once per machine. The stable path lets kernels stay cached."""
    parent = private_folder()
    folder = parent / f"code-{hashlib.sha256(archive).hexdigest()[:24]}"
    if not folder.exists():
        draft = tempfile.mkdtemp(dir=parent)
        zipfile.ZipFile(io.BytesIO(archive)).extractall(draft)
        try:
            os.rename(draft, folder)
        except OSError:  # another worker was first
            shutil.rmtree(draft)
    return folder


@cache
def package_folder() -> Path:
    """This package's files on disk. Imported from a zip, as ``--py-files`` supplies it, it is extracted."""
    folder = Path(__file__).parent
    if archive := getattr(__spec__.loader, "archive", None):
        return unpack(Path(archive).read_bytes()) / folder.relative_to(archive)
    return folder


def provide_package(read_archive: Callable[[], bytes]) -> None:
    """Put the shipped package on the path, unless one is installed."""
    if importlib.util.find_spec(PACKAGE) is None:
        sys.path.append(str(unpack(bz2.decompress(read_archive()))))
        importlib.invalidate_caches()


def _load_pyfunc(path: str) -> Any:
    provide_package(Path(path, PACKAGE_ARCHIVE).read_bytes)
    return importlib.import_module(f"{PACKAGE}.flavor.pyfunc").load(path)
