"""From what pickles need to the code that a new pack stores, and the libraries and Python that it pins."""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import pyarrow as pa

from mlflow_spark_groups.errors import DamagedPackError, InputError
from mlflow_spark_groups.pack.code import archives, libraries, pickling
from mlflow_spark_groups.pack.code.definitions import BYTECODE
from mlflow_spark_groups.pack.code.pickling import Definition, Needs
from mlflow_spark_groups.pack.manifest import DEFINITIONS, FUNCTIONS, USER_CODE
from mlflow_spark_groups.pack.reader import Pack

_CARRIED = "<carried>"  # among the needs: some pickle comes from an earlier pack
# A checksum follows a pickle's opcode for a text of 32 bytes, or the prefix of a mounted zip's name.
_CHECKSUM = re.compile(rb"(?:\x8c\x20|%b)([0-9a-f]{32})" % archives.PREFIX.encode())


@dataclass
class Code:
    files: dict[str, bytes] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    python: str | None = None


class _PlainData(pickle.Unpickler):
    """Runs no code, so that a pack can be copied where pickles are forbidden."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise DamagedPackError(
            f"{DEFINITIONS} names {module}.{name}, and may hold only bytes. Restore the pack."
        )


def stored_definitions(pack: Pack) -> dict[str, bytes]:
    def read() -> tuple[dict[str, bytes], int]:
        data = pack.read_file(DEFINITIONS)
        return (_PlainData(io.BytesIO(data)).load(), len(data)) if data else ({}, 1)

    return pack.cached("definitions", read)


def of_stored(pack: Pack, pickles: Iterable[pa.Scalar]) -> Needs:
    """The definitions and zips that some of a pack's pickles use, whose checksums they hold as text."""
    found: Needs = {_CARRIED}
    if len(pack.manifest.files) == 1:  # only the groups table
        return found
    definitions = stored_definitions(pack)
    keys = {key.decode() for data in pickles for key in _CHECKSUM.findall(data.as_py() or b"")}
    found |= {Definition(key, definitions[key]) for key in keys & definitions.keys()}
    keys |= {inner.decode() for key in keys for inner in _CHECKSUM.findall(definitions.get(key, b""))}
    return found | {archives.PREFIX + key for key in keys if pack.manifest.file(archives.file_name(key))}


def gather(needs: Needs, functions: Mapping[str, Callable[..., object]] | None, earlier: Pack | None) -> Code:
    """Files are named by checksum, so carried models' code lies beside newer versions of it."""
    files, given = {}, archives.given.get()
    if functions:
        files[FUNCTIONS] = pickling.dumps(dict(functions), needs)
    elif functions is None and earlier and (kept := earlier.read_file(FUNCTIONS)):
        files[FUNCTIONS] = kept
        needs |= of_stored(earlier, [pa.scalar(kept)])
    files |= pickling.archives_in(needs | {given.__name__} if given else needs)
    if definitions := pickling.definitions_in(needs):
        files[DEFINITIONS] = pickle.dumps(dict(sorted(definitions.items())), protocol=5)
    modules = {name for name in needs if isinstance(name, str)} - {BYTECODE, _CARRIED}
    code = Code(files, libraries.versions(modules), pickling.PYTHON if BYTECODE in needs else None)
    if earlier and _CARRIED in needs:
        if code.python and earlier.manifest.python not in (None, code.python):
            raise InputError(
                f"base holds code for Python {earlier.manifest.python}, and this is {code.python}. Train without base."
            )
        code.python = code.python or earlier.manifest.python
        code.libraries = earlier.manifest.libraries | code.libraries
        zips = [
            USER_CODE,
            *(archives.file_name(name) for name in modules if name.startswith(archives.PREFIX)),
        ]
        files |= {name: data for name in sorted(zips) if (data := earlier.read_file(name))}
    if functions is None and given:  # in a copy, code_paths can only supply modules that the pack lacks
        files.setdefault(USER_CODE, files.pop(archives.file_name(given.__name__)))
    return code
