"""Column names: as arguments, in Spark SQL, and among a frame's columns."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from mlflow_spark_groups.errors import InputError

Names = str | Sequence[str] | None


def quoted(name: str) -> str:
    """A column's name as Spark SQL reads it, whatever characters it has."""
    return "`" + name.replace("`", "``") + "`"


def as_names(argument: str, value: Any) -> list[str]:
    """An argument that is nothing, a column name or several, as a list."""
    if value is None:
        return []
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for name in listed:
        if not isinstance(name, str):
            raise InputError(
                f"{argument} has {name!r}, which is not a column name. Name columns with strings."
            )
        if listed.count(name) > 1:
            raise InputError(f"{argument} names the column {name!r} twice. Name it once.")
    return listed


def locate(wanted: Sequence[str], present: list[Any], ignore_case: bool = False) -> list[int]:
    """The position of each wanted column, which must be present exactly once."""
    if ignore_case:
        spelling = {name.lower(): name for name in wanted}
        present = [
            name if name in wanted and len(spelling) < len(wanted) else spelling.get(name.lower(), name)
            for name in present
        ]
    position = {name: i for i, name in enumerate(present)}
    if len(position) < len(present):
        for name, count in Counter(present).items():
            if count > 1 and name in wanted:
                raise InputError(f"The data has {count} columns named {name!r}. Rename or drop all but one.")
    try:
        return [position[name] for name in wanted]
    except KeyError as error:
        missing, by_lower = error.args[0], {str(name).lower(): name for name in present}
        close = difflib.get_close_matches(missing.lower(), by_lower, n=1)
        remedy = f"Did you mean {by_lower[close[0]]!r}?" if close else "Add it, or rename a column."
        shown = ", ".join(map(repr, present[:20])) + (", ..." if len(present) > 20 else "")
        raise InputError(f"The data has no column {missing!r}; it has {shown or 'none'}. {remedy}") from None
