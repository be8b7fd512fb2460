"""A bundle's files, within limits, and the JSON forms of its attributes."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mlflow_spark_groups.compiled.program import NotCompilable

MOST_BYTES = 2**29  # zipped or unpacked
MOST_FILES = 2**17


def check_size(size: int, files: int = 1) -> None:
    if size > MOST_BYTES:
        raise NotCompilable(f"it takes {size:,} bytes, and the limit is {MOST_BYTES:,}")
    if files > MOST_FILES:
        raise NotCompilable(f"it has {files:,} files, and the limit is {MOST_FILES:,}")


class Archive:
    """Each file can be read once, so that no bundle costs more than its size."""

    def __init__(self, sizes: Mapping[str, int], read: Callable[[str], bytes]) -> None:
        check_size(sum(sizes.values()), len(sizes))
        self._sizes, self._unread, self._read = sizes, set(sizes), read

    @classmethod
    def unzip(cls, data: bytes) -> Archive:
        file = zipfile.ZipFile(io.BytesIO(data))
        members = {info.filename.lstrip("/"): info for info in file.infolist() if not info.is_dir()}
        if any(info.compress_type > zipfile.ZIP_DEFLATED or info.flag_bits & 1 for info in members.values()):
            raise NotCompilable("the zip is encrypted, or compressed in a way that MLeap does not use")

        def read(name: str) -> bytes:
            with file.open(members[name]) as member:
                return member.read(members[name].file_size + 1)  # inflates no more than was declared

        return cls({name: info.file_size for name, info in members.items()}, read)

    def text(self, name: str) -> str:
        if name not in self._unread:
            raise NotCompilable(f"it {'refers twice to' if name in self._sizes else 'has no file'} {name!r}")
        self._unread.remove(name)
        return self._read(name).decode()

    def json(self, name: str) -> Any:
        return json.loads(self.text(name))


def zipped(files: Mapping[str, str]) -> bytes:
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as file:
        for name, text in files.items():
            file.writestr(name, text)
    return sink.getvalue()


def double(value: Any) -> float:
    return np.nan if value is None else float(value)


class Attributes:
    """The JVM leaves out zeros, false and empty lists, and writes NaN as null."""

    def __init__(self, model: Mapping[str, Any]) -> None:
        self._values = model.get("attributes") or {}

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def number(self, name: str, default: float | None = None) -> float:
        if default is not None and name not in self:
            return default
        return double(self._values[name].get("double", 0.0))

    def count(self, name: str, field: str = "long") -> int:
        if not isinstance(value := self._values[name].get(field, 0), int) or value < 0:
            raise NotCompilable(f"{name} is {value!r:.40}, which is not a count")
        return value

    def flag(self, name: str) -> bool:
        return bool(self._values[name].get("boolean", False))

    def text(self, name: str) -> str:
        return self._values.get(name, {}).get("string", "")

    def texts(self, name: str) -> list[str]:
        return [str(item) for item in self.items(name, "string")]

    def items(self, name: str, field: str) -> list[Any]:
        return self._values[name].get(field, [])

    def array(self, name: str) -> np.ndarray:
        return np.array(self.items(name, "double"), np.float64).ravel()


def attribute(value: Any) -> dict[str, Any]:
    """An array is a tensor, a Python int is a long, and a dict is in its final form already."""
    if isinstance(value, dict):
        return value
    if isinstance(value, np.ndarray):
        doubles = [_json_double(number) for number in value.ravel(order="F").tolist()]
        return {"type": "tensor", "double": doubles, "shape": tensor_shape(*value.shape)}
    if isinstance(value, list):
        if value and isinstance(value[0], str):
            return {"type": "list", "string": value}
        return {"type": "list", "double": [_json_double(number) for number in value]}
    if isinstance(value, float):
        return {"double": _json_double(value)}
    return {{bool: "boolean", int: "long", str: "string"}[type(value)]: value}


def tensor_shape(*sizes: int) -> dict[str, Any]:
    return {"dimensions": [{"size": size, "name": ""} for size in sizes]}


def _json_double(value: float) -> float | None:
    if np.isinf(value):
        raise NotCompilable("a parameter is infinite")
    return None if np.isnan(value) else value
