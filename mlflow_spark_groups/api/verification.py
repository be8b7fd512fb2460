"""`verify`."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from mlflow_spark_groups.flavor.mlmodel import locate
from mlflow_spark_groups.pack.checksums import DamagedFileError, VerifiedFile, size_fault
from mlflow_spark_groups.pack.manifest import CHUNK, SHARDS, File
from mlflow_spark_groups.pack.reader import read_manifest

_STRIDE = 128 * CHUNK


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if the pack is whole."""

    files: int
    damaged: dict[str, str]  # file -> what is wrong with it
    strays: list[str]  # left by lost task attempts; never read, and safe to delete

    @property
    def ok(self) -> bool:
        return not self.damaged

    def __bool__(self) -> bool:
        return self.ok


def verify(model_uri: str | os.PathLike[str]) -> Verification:
    """Read every file of a pack from its store, past any cache, and check it against the manifest.

    Raises only if the manifest itself cannot be trusted. Unpickles nothing.
    """
    store, checksum = locate(model_uri)
    manifest, sizes = read_manifest(store, checksum), store.list()

    def fault(file: File) -> str | None:
        try:
            if not (wrong_size := size_fault(file, sizes.get(file.name))):
                for start in range(0, file.size, _STRIDE):
                    VerifiedFile(store, file, use_cache=False).fetch(start, min(start + _STRIDE, file.size))
        except DamagedFileError as error:
            return error.reason
        return wrong_size

    files = {file.name: file for file in manifest.all_files}
    with ThreadPoolExecutor(4) as pool:
        damaged = {name: why for name, why in zip(files, pool.map(fault, files.values()), strict=True) if why}
    return Verification(
        len(files), damaged, [name for name in sizes if name.startswith(SHARDS) and name not in files]
    )
