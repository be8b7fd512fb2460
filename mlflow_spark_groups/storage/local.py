"""A folder on a file system."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mlflow_spark_groups.storage.backend import Fault, open_source

_TEMPORARY = ".artifact.uploading."  # MLflow's own local repository hides such names from its readers
_FAULTS = {
    errno.ENOENT: Fault.NO_FILE,
    errno.ENOTDIR: Fault.NO_FILE,
    errno.EISDIR: Fault.NO_FILE,
    errno.EACCES: Fault.DENIED,
    errno.EPERM: Fault.DENIED,
    errno.EROFS: Fault.DENIED,
}


class LocalFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def upload(self, name: str, source: bytes | Path) -> None:
        target = self.root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        # Machines that share a disk can have equal process ids, so the temporary name needs a UUID.
        temporary = target.with_name(_TEMPORARY + uuid.uuid4().hex)
        try:
            with open_source(source) as data, temporary.open("xb") as sink:
                shutil.copyfileobj(data, sink)
                sink.flush()
                os.fsync(sink.fileno())  # network file systems report a full disk only now
            temporary.replace(target)
        except BaseException:
            with suppress(OSError):
                temporary.unlink()
            raise

    def download(self, name: str, target: Path) -> None:
        shutil.copyfile(self.root / name, target)

    def read(self, name: str, start: int, length: int | None) -> bytes:
        with (self.root / name).open("rb") as file:
            left = max(0, os.fstat(file.fileno()).st_size - start)
            file.seek(start)
            return file.read(left if length is None else min(length, left))

    def entries(self, prefix: str, recursive: bool) -> Iterator[tuple[str, int | None]]:
        try:
            with os.scandir(self.root / prefix) as scan:
                found = list(scan)
        except (FileNotFoundError, NotADirectoryError):
            return
        for entry in found:
            name = prefix + entry.name
            if entry.is_dir() and not recursive:
                yield name, None
            elif entry.is_dir(follow_symlinks=False):
                yield from self.entries(f"{name}/", recursive)
            # A recursive listing includes temporary files, so that those of killed writers get deleted.
            elif entry.is_file() and (recursive or not entry.name.startswith(_TEMPORARY)):
                with suppress(FileNotFoundError):  # renamed or deleted since the scan
                    yield name, entry.stat().st_size

    def delete(self, name: str) -> None:
        if not (path := self.root / name).is_dir():
            path.unlink()

    def diagnose(self, error: Exception) -> Fault:
        return _FAULTS.get(getattr(error, "errno", 0), Fault.OTHER)
