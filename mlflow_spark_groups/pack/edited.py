"""A pack that exists only in memory: a new groups table over some of the models of stored packs."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import pyarrow as pa

from mlflow_spark_groups.pack.code.needs import stored_definitions
from mlflow_spark_groups.pack.manifest import DEFINITIONS, Manifest
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.storage.store import Store


@dataclass(frozen=True)
class TableInMemory:
    """Stands in for a store whose only file is the groups table."""

    data: bytes
    description: str
    local_path = "memory"  # not None, since what is read from here needs no cache on disk

    def read(self, name: str, start: int, length: int) -> bytes:
        return self.data[start : start + length]

    def __str__(self) -> str:
        return self.description


@dataclass(frozen=True)
class Share:
    """The entries of a stored pack that an edited pack uses."""

    pack: Pack
    is_used: np.ndarray  # for each of its entries


class EditedPack(Pack):
    """Its entries are the used ones of each share in turn, and its blocks are what is left of theirs.

    So it is numbered without gaps, as a stored pack is, and no reader ever sees a model that was left out.
    """

    def __init__(self, table: TableInMemory, manifest: Manifest, identity: str, shares: list[Share]) -> None:
        super().__init__(cast(Store, table), manifest, identity)
        self.shares = shares

    def __reduce__(self) -> tuple[Any, ...]:
        return EditedPack, (self.store, self.manifest, self.identity, self.shares)

    def reading(self, packs: Iterable[Pack]) -> EditedPack:
        """The same pack, read from these copies of its shares' packs."""
        shares = [Share(pack, share.is_used) for pack, share in zip(packs, self.shares, strict=True)]
        return EditedPack(cast(TableInMemory, self.store), self.manifest, self.identity, shares)

    def read_file(self, name: str) -> bytes | None:
        holders = [share.pack for share in self.shares if share.pack.manifest.file(name)]
        if name == DEFINITIONS and len(holders) > 1:
            joined = {key: data for pack in holders for key, data in stored_definitions(pack).items()}
            return pickle.dumps(joined, protocol=5)
        return holders[0].read_file(name) if holders else None

    @cached_property
    def _pieces(self) -> list[tuple[Pack, int, np.ndarray]]:
        """For each block: its stored pack, its block there, and which rows of that it has."""
        return [
            (share.pack, block, is_used)
            for share in self.shares
            for block, is_used in enumerate(np.split(share.is_used, share.pack.block_starts[1:-1]))
            if is_used.any()
        ]

    @cached_property
    def block_starts(self) -> np.ndarray:
        return np.cumsum([0, *(np.count_nonzero(is_used) for _, _, is_used in self._pieces)])

    def read_block(self, block: int, columns: Sequence[str] | None = None) -> pa.Table:
        pack, stored_block, is_used = self._pieces[block]
        table = pack.read_block(stored_block, columns)
        return table if is_used.all() else table.filter(is_used)

    @property
    def is_local(self) -> bool:
        return all(share.pack.is_local for share in self.shares)


def shares_of(pack: Pack) -> list[Share]:
    return (
        pack.shares if isinstance(pack, EditedPack) else [Share(pack, np.ones(pack.block_starts[-1], bool))]
    )
