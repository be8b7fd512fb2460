"""A folder on a file system."""

import os
import shutil
import uuid
from pathlib import Path
from typing import BinaryIO


class LocalFolder:
    def __init__(self, root: Path) -> None:
        self.root = root

    def upload(self, name: str, source: BinaryIO, size: int) -> None:
        target = self.root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with draft.open("xb") as sink:
                shutil.copyfileobj(source, sink)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def read(self, name: str, start: int, length: int) -> bytes:
        with (self.root / name).open("rb") as source:
            source.seek(start)
            return source.read(length)

    def list(self, prefix: str) -> dict[str, int]:
        paths = (Path(at, name) for at, _, names in os.walk(self.root / prefix) for name in names)
        return {path.relative_to(self.root).as_posix(): path.stat().st_size for path in paths}
