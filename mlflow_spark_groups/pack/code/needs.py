"""The code that a new pack stores, and the libraries and Python that it needs."""

from __future__ import annotations

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.pack.code import archives, libraries, pickling
from mlflow_spark_groups.pack.code.definitions import BYTECODE
from mlflow_spark_groups.pack.index import keys_of
from mlflow_spark_groups.pack.manifest import DEFINITIONS, FUNCTIONS, GROUPS, USER_CODE, Spec
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring.loading import stored_definitions
from mlflow_spark_groups.training.retraining import FITTED

# A checksum follows a pickle's opcode for a text of 32 bytes, or the prefix of a mounted zip's name.
_CHECKSUM = re.compile(rb"(?:\x8c\x20|%b)([0-9a-f]{32})" % archives.PREFIX.encode())


def gather(
    spec: Spec,
    seen: set[Any],
    functions: Mapping[str, Any] | None,
    archive: bytes | None,
    earlier: Pack | None,
    groups: pa.Table,
) -> tuple[dict[str, bytes], dict[str, str], str | None]:
    """The files, the libraries' versions and the Python version for pickles that were made with ``seen``.

    Models that come from ``earlier`` bring their code along. Names are checksums, so versions lie side by side.
    With ``functions`` None, the new pack is a copy of ``earlier``.
    """
    if spec.scoring_only:
        return {}, {}, None
    with archives.named(archive):
        files = {FUNCTIONS: pickling.dumps(dict(functions), seen)} if functions else {}
    files |= pickling.archives_in(seen | {archives.mount(archive).__name__} if archive else seen)
    definitions = pickling.definitions_in(seen)
    versions = libraries.versions(name for name in seen if isinstance(name, str) and name != BYTECODE)
    python = pickling.PYTHON if BYTECODE in seen else None
    carried = groups.filter((pc.field("origin") != FITTED) & (pc.field("entry") >= 0)) if earlier else None
    if earlier and (functions is None or carried):
        if python and earlier.manifest.python not in (None, python):
            raise InputError(
                f"base holds code for Python {earlier.manifest.python}, and this is {python}. Train without base."
            )
        python, versions = python or earlier.manifest.python, earlier.manifest.libraries | versions
        old = stored_definitions(earlier)
        names = {file.name for file in earlier.manifest.files} - {GROUPS, DEFINITIONS, *files}
        if functions is not None:
            optional = {name for name in names if name not in (FUNCTIONS, USER_CODE)}
            checksums = {*old.keys() - definitions.keys(), *(Path(name).stem for name in optional)}
            used = _referred_to(checksums, earlier, carried, old)
            old = {key: data for key, data in old.items() if key in used}
            names = names & {USER_CODE} | {name for name in optional if Path(name).stem in used}
        definitions = old | definitions
        files |= {name: earlier.read_file(name) or b"" for name in sorted(names)}
    if definitions:
        files[DEFINITIONS] = pickle.dumps(dict(sorted(definitions.items())), protocol=5)
    return files, versions, python


def _referred_to(
    checksums: set[str], earlier: Pack, carried: pa.Table, definitions: dict[str, bytes]
) -> set[str]:
    """Which of these definitions and zips the carried models use. Their pickles hold the checksums as text."""
    index, entry_of_row = earlier.index()
    rows = np.array(index.match(keys_of(carried, len(earlier.spec.keys)), len(carried)))
    entries = entry_of_row[rows[carried["level"].to_numpy(), np.arange(len(carried))]]
    blocks, found = earlier.block_of(entries), set[bytes]()
    for block in np.unique(blocks).tolist() if checksums else ():
        models = earlier.read_block(block, ["model"])["model"]
        for data in models.take(entries[blocks == block] - earlier.block_starts[block]).to_pylist():
            found.update(_CHECKSUM.findall(data))
    for key in list(found):
        found.update(_CHECKSUM.findall(definitions.get(key.decode(), b"")))
    return checksums & {key.decode() for key in found}
