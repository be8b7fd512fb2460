"""What `Store` asks of each kind of storage."""

import io
import mimetypes
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO, Protocol
from urllib.parse import urlsplit

TRANSFERS = 16  # files in flight at once


class Fault(Enum):
    """What an exception of a storage library means for the caller."""

    NO_FILE = auto()
    NO_BUCKET = auto()
    DENIED = auto()
    UNREACHABLE = auto()
    FULL = auto()
    CUT = auto()  # a body ended early, which the library does not retry
    OTHER = auto()


class Backend(Protocol):
    """A picklable folder. Names are checked and relative; a prefix is empty or ends with a slash."""

    def upload(self, name: str, source: bytes | Path) -> None:
        """Write a file, all or nothing, and check that it arrived."""

    def download(self, name: str, target: Path) -> None:
        """Copy a file to this machine, in bounded memory."""

    def read(self, name: str, start: int, length: int | None) -> bytes:
        """Read a range of at least one byte, or with no length the whole file."""

    def entries(self, prefix: str, recursive: bool) -> Iterator[tuple[str, int | None]]:
        """Names and sizes. Folders have no size, and appear only when not recursive."""

    def delete(self, name: str) -> None:
        """Remove a file."""

    def diagnose(self, error: Exception) -> Fault:
        """Interpret what one of the other methods raised."""


def open_source(source: bytes | Path) -> BinaryIO:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def source_size(source: bytes | Path) -> int:
    return source.stat().st_size if isinstance(source, Path) else len(source)


def content_type(name: str) -> str | None:
    """None for a compressed file, whose name would give the type of what is inside it."""
    kind, compression = mimetypes.guess_type(name)
    return None if compression else kind


def split_bucket(uri: str) -> tuple[str, str]:
    """The bucket, and the prefix of every key under the URI."""
    parts = urlsplit(uri)
    root = parts.path.removeprefix("/").rstrip("/")
    return parts.netloc, root and f"{root}/"
