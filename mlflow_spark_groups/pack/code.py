"""Python code as zips: this package's own, and the modules that a user names in ``code_paths``."""

from __future__ import annotations

import importlib
import io
import os
import sys
import zipfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from mlflow_spark_groups import bootstrap
from mlflow_spark_groups.errors import InputError

LARGEST = 256 << 20


def archive(paths: Iterable[str | os.PathLike[str]]) -> bytes:
    """A zip with each file or folder at its top. The same files give the same bytes."""
    files = {}
    for path in (Path(given).resolve() for given in paths):
        if not path.exists():
            raise InputError(
                f"code_paths has {str(path)!r}, which does not exist. Give a module's file or folder."
            )
        for file in [path] if path.is_file() else sorted(path.rglob("*")):
            name = file.relative_to(path.parent)
            # Hidden files, such as .env and .git, are where secrets live.
            if file.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts[1:]):
                files[name.as_posix()] = file
    if (size := sum(file.stat().st_size for file in files.values())) > LARGEST:
        raise InputError(f"code_paths holds {size:,} bytes, and the limit is 256 MiB. Leave data files out.")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for member, file in files.items():
            zipped.writestr(zipfile.ZipInfo(member), file.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@cache
def package_archive() -> bytes:
    return archive([Path(bootstrap.__file__).parent])


def activate(folder: Path) -> None:
    """Let imports find unpacked user code: after what is installed, and instead of other packs' code."""
    if sys.path[-1] == str(folder):
        return
    shipped = f"{folder.parent}{os.sep}code-"
    own = {path.stem for path in folder.iterdir()} - {bootstrap.PACKAGE}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in own:
            place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
            if place.startswith(shipped) and not place.startswith(str(folder)):
                del sys.modules[name]
    others = [
        path for path in sys.path if path.startswith(shipped) and not Path(path, bootstrap.PACKAGE).exists()
    ]
    sys.path[:] = [*(path for path in sys.path if path not in others), str(folder)]
    importlib.invalidate_caches()
