"""A module as bytes: a pickle of its structure, then its tensors, which load on a CPU and run no code."""

from __future__ import annotations

import io
import struct
from typing import Any

import torch

from mlflow_spark_groups.pack.code import pickling, restoring
from mlflow_spark_groups.pack.code.pickling import Needs

_PICKLE_SIZE = struct.Struct("<Q")


def dump(module: torch.nn.Module, needs: Needs) -> bytes:
    tensors: dict[int, tuple[int, torch.Tensor]] = {}  # by id, so that a tied weight stays one tensor

    class Pickler(pickling.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            # A Parameter pickles as a wrapper around a plain tensor.
            return tensors.setdefault(id(obj), (len(tensors), obj))[0] if type(obj) is torch.Tensor else None

    structure, file = pickling.dumps(module, needs, kind=Pickler), io.BytesIO()
    torch.save([tensor.detach().cpu() for _, tensor in tensors.values()], file)
    return b"".join([_PICKLE_SIZE.pack(len(structure)), structure, file.getbuffer()])


def structure_of(data: bytes) -> bytes:
    return data[_PICKLE_SIZE.size : _PICKLE_SIZE.size + _PICKLE_SIZE.unpack_from(data)[0]]


def tensors_of(data: bytes) -> list[torch.Tensor]:
    pickling.require_unpickling_allowed()
    start = _PICKLE_SIZE.size + _PICKLE_SIZE.unpack_from(data)[0]
    return torch.load(io.BytesIO(data[start:]), weights_only=True)


def load(data: bytes, tensors: list[torch.Tensor]) -> torch.nn.Module:
    """The module, around its own tensors or others like them."""
    pickling.require_unpickling_allowed()

    class Unpickler(restoring.Unpickler):
        def persistent_load(self, position: int) -> torch.Tensor:
            return tensors[position]

    return Unpickler(io.BytesIO(structure_of(data))).load()
