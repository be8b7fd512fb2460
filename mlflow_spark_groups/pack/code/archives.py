"""Python code as zips: this package's own, and the modules that a user names in ``code_paths``."""

from __future__ import annotations

import builtins
import bz2
import importlib
import io
import os
import sys
import uuid
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader, all_suffixes
from pathlib import Path
from types import ModuleType
from typing import Any

from mlflow_spark_groups import bootstrap
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack.manifest import digest

LARGEST = 256 << 20
PREFIX = "stored_code_"
mounted: dict[str, bytes] = {}  # each zip, by the name of its package
# The mounted `code_paths` of the call that is running. `named` sets it.
given: ContextVar[ModuleType | None] = ContextVar("code_paths", default=None)


def archive(paths: Iterable[str | os.PathLike[str]], compression: int = zipfile.ZIP_DEFLATED) -> bytes:
    """A zip with each file or folder at its top. The same files give the same bytes."""
    files = {}
    for path in (Path(entry).resolve() for entry in paths):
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
            zipped.writestr(zipfile.ZipInfo(member), file.read_bytes(), compression)
    return buffer.getvalue()


@cache
def package_archive() -> bytes:
    """This package, compressed as a whole, which takes two fifths less room than file by file."""
    return bz2.compress(archive([bootstrap.package_folder()], zipfile.ZIP_STORED))


def packages_folder() -> Path:
    """Each mounted zip is a file in this folder on the path, so that joblib's child processes can import it."""
    folder = bootstrap.private_folder() / "packages"
    folder.mkdir(exist_ok=True)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    return folder


def mount(zipped: bytes) -> ModuleType:
    """Import a zip's modules as one package. Its name is the zip's checksum, so two versions do not clash."""
    name = PREFIX + digest(zipped)
    if name not in mounted:
        folder = packages_folder()
        draft = folder / f"{uuid.uuid4().hex}.draft"
        source = f"from {__name__} import adopt\nadopt(__name__, {str(bootstrap.unpack(zipped))!r})\n"
        draft.write_text(source, encoding="utf-8")
        draft.replace(folder / f"{name}.py")
        importlib.invalidate_caches()
        mounted[name] = zipped
    return importlib.import_module(name)


def adopt(root: str, folder: str) -> None:
    """Make the module ``root`` the parent of the modules in ``folder``, and redirect their imports to it."""
    files = (file.relative_to(folder) for file in Path(folder).rglob("*"))
    names = {file.parts[0].partition(".")[0] for file in files if file.name.endswith(tuple(all_suffixes()))}
    names -= {bootstrap.PACKAGE, "__main__"}

    def import_module(name: str, package: str | None = None) -> ModuleType:
        return importlib.import_module(f"{root}.{name}" if name.partition(".")[0] in names else name, package)

    def importer(
        name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level == 0 and top in names:
            module = builtins.__import__(f"{root}.{name}", fromlist=fromlist)
            return module if fromlist else import_module(top)
        module = builtins.__import__(name, globals, locals, fromlist, level)
        return redirected if module is importlib else module

    redirected = ModuleType(f"{root}.importlib")
    vars(redirected).update(import_module=import_module, __getattr__=partial(getattr, importlib))
    sys.modules[redirected.__name__] = redirected
    import_module.__module__, import_module.__qualname__ = redirected.__name__, "import_module"
    vars(sys.modules[root]).update(__path__=[folder], __names__=names, __importer__=importer)
    if _Loader not in sys.meta_path:
        sys.meta_path.insert(0, _Loader)


class _Loader(SourceFileLoader):
    """Finds and runs stored modules, whose import statements look in their own zip first."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(PREFIX) and path else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        importer = sys.modules[self.name.partition(".")[0]].__importer__
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": importer}
        super().exec_module(module)


@contextmanager
def named(zipped: bytes | None) -> Iterator[None]:
    """Inside this block, pickles refer to this zip for the modules that it holds, and do not copy their code."""
    token = given.set(mount(zipped) if zipped else None)
    try:
        yield
    finally:
        given.reset(token)


def stored_name(module: str) -> str | None:
    """The name of a module's copy in a mounted zip, if it has one."""
    if module.startswith(PREFIX):
        return module
    package = given.get()
    return (
        f"{package.__name__}.{module}" if package and module.partition(".")[0] in package.__names__ else None
    )


def file_name(package: str) -> str:
    return f"code/{package.removeprefix(PREFIX)}.zip"
