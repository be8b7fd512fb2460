"""A bundle's files, within limits, and the JSON forms of its attributes."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from mlflow_spark_groups.compiled.program import NotCompilable
from mlflow_spark_groups.pack.sizes import json_items

MOST_BYTES = 2**29  # zipped or unpacked
MOST_FILES = 2**17
# Parsed JSON takes many times its text. Trees become arrays a piece at a time, and the rest is held as parsed.
LONGEST_JSON = 2**27  # bytes that are parsed at once
MOST_ITEMS = 2**23  # values and keys outside the trees, and in one piece of a tree
MOST_TREE_ITEMS = 2**26
_PIECE = 2**20  # bytes


def _require(what: str, count: int, unit: str, limit: int) -> None:
    if count > limit:
        raise NotCompilable(f"{what} {count:,} {unit}, and the limit is {limit:,}")


def check_size(size: int, files: int = 1) -> None:
    _require("it takes", size, "bytes", MOST_BYTES)
    _require("it has", files, "files", MOST_FILES)


class Archive:
    """Each file can be read once, so that no bundle costs more than its size."""

    def __init__(self, sizes: Mapping[str, int], read: Callable[[str], bytes]) -> None:
        check_size(sum(sizes.values()), len(sizes))
        self._sizes, self._unread, self._read = sizes, set(sizes), read
        self._items = self._tree_items = 0

    @classmethod
    def unzip(cls, data: bytes) -> Archive:
        # Each entry of a zip's directory starts with these bytes, and opening it makes an object for each.
        _require("it has", data.count(b"PK\x01\x02"), "files and folders", 2 * MOST_FILES)
        file = zipfile.ZipFile(io.BytesIO(data))
        members = {info.filename.lstrip("/"): info for info in file.infolist() if not info.is_dir()}
        if any(info.compress_type > zipfile.ZIP_DEFLATED or info.flag_bits & 1 for info in members.values()):
            raise NotCompilable("the zip is encrypted, or compressed in a way that MLeap does not use")

        def read(name: str) -> bytes:
            with file.open(members[name]) as member:
                return member.read(members[name].file_size + 1)  # inflates no more than was declared

        return cls({name: info.file_size for name, info in members.items()}, read)

    def json(self, name: str) -> Any:
        _require(f"{name!r} takes", self._sizes.get(name, 0), "bytes", LONGEST_JSON)
        return self.parse(name, self._take(name))

    def parse(self, name: str, data: bytes) -> Any:
        """JSON from the file ``name``, which counts towards the bundle's limit."""
        self._items += json_items(data)
        _require(f"with {name!r} it has", self._items, "JSON values and keys", MOST_ITEMS)
        return json.loads(data.decode())

    def json_lines(self, name: str) -> Iterator[Any]:
        """The value on each line of a tree's file."""
        data = self._take(name)
        self._tree_items += json_items(data)
        _require(f"with {name!r} its trees have", self._tree_items, "JSON values and keys", MOST_TREE_ITEMS)
        file = io.BytesIO(data)
        while piece := file.read(_PIECE) + file.readline(LONGEST_JSON):
            _require(f"a line of {name!r} takes at least", len(piece), "bytes", LONGEST_JSON)
            if len(piece) > MOST_ITEMS:
                _require(
                    f"a line of {name!r} has about", json_items(piece), "JSON values and keys", MOST_ITEMS
                )
            yield from json.loads("[" + piece.strip().replace(b"\n", b",").decode() + "]")

    def _take(self, name: str) -> bytes:
        if name not in self._unread:
            raise NotCompilable(f"it {'refers twice to' if name in self._sizes else 'has no file'} {name!r}")
        self._unread.remove(name)
        return self._read(name)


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
