"""Format 1's columns, which recorded a type and a zone but no pandas dtype."""

from __future__ import annotations

from typing import Any

_NULLABLE = {"bool": "boolean", "float": "Float32", "double": "Float64"}


def upgrade(column: dict[str, Any], is_key: bool) -> dict[str, Any]:
    """Add the dtype in which release 0.1 gave the column to models. Its instants kept their zone."""
    kind, is_nullable = column["type"], column.pop("loose")
    if kind == "instant":
        column["dtype"] = "datetime64[us, UTC]"
    elif is_nullable and not is_key and kind != "timestamp":
        column["dtype"] = _NULLABLE.get(kind, kind.replace("uint", "UInt").replace("int", "Int"))
    elif kind == "decimal" and is_key:
        column["dtype"] = "object"
    return column
