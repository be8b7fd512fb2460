"""The options for networks, checked when a pack is made."""

from __future__ import annotations

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from mlflow_spark_groups.errors import InputError

PRECISIONS = ("float32", "bfloat16", "float16")


def _is_size(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) > 0


def check(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in the form that the manifest holds."""
    checked = dict(settings)

    def refuse(name: str, wanted: str) -> InputError:
        return InputError(f"{name} is {settings[name]!r}. Give {wanted}.")

    if "batch_size" in settings:
        if not _is_size(settings["batch_size"]):
            raise refuse("batch_size", "a positive integer")
        checked["batch_size"] = int(settings["batch_size"])
    if "device" in settings:
        checked["device"] = str(settings["device"])
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", checked["device"]):
            raise refuse("device", "'auto', 'cpu', 'cuda' or 'cuda:N'")
    if settings.get("precision", PRECISIONS[0]) not in PRECISIONS:
        raise refuse("precision", f"one of {PRECISIONS}")
    if "input_shapes" in settings:
        shapes = settings["input_shapes"]
        if not isinstance(shapes, Mapping) or not all(
            isinstance(s, tuple | list) and all(map(_is_size, s)) for s in shapes.values()
        ):
            raise refuse(
                "input_shapes", "a dict from column name to one row's shape, such as {'image': (1, 28, 28)}"
            )
        checked["input_shapes"] = {name: list(map(int, shape)) for name, shape in shapes.items()}
    return checked
