"""Patterns such as ``{state}/{store:d}.joblib``, which say where a file's name holds its key.

The ``parse`` library is too lenient for keys: it reads "0x1F" as 31, lets a field span folders, and picks one
reading of "x_y_z" under ``{a}_{b}`` without saying that there are two.
"""

import re
from datetime import date, datetime
from string import Formatter

from mlflow_spark_groups.api.export_folder import Key
from mlflow_spark_groups.errors import InputError

EXAMPLE = "such as '{store:d}_rf.joblib'"


class Pattern:
    """Reads a key from a file's name."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        try:
            parts = list(Formatter().parse(pattern))
        except ValueError as error:
            raise InputError(f"Cannot read the pattern {pattern!r}: {error}. Write one {EXAMPLE}.") from error
        self.specs = {name: spec or "" for _, name, spec, _ in parts if name is not None}
        self.fields = list(self.specs)
        if not self.fields or "" in self.specs:
            raise InputError(f"The pattern {pattern!r} needs a named field per key column, {EXAMPLE}.")
        regex = ""
        for literal, name, _, _ in parts:
            regex += re.escape(literal)
            if name is not None:  # a field that is repeated must repeat its text
                group = f"f{self.fields.index(name)}"
                regex += f"(?P={group})" if f"(?P<{group}>" in regex else f"(?P<{group}>{self._regex(name)})"
        # A name is ambiguous if its text fields differ between a greedy and a lazy match.
        self._longest, self._shortest = re.compile(regex), re.compile(regex.replace("[^/]+", "[^/]+?"))

    def _regex(self, name: str) -> str:
        spec = self.specs[name]
        if re.fullmatch(r"0?\d*d", spec):
            return "-?[0-9]+"
        if "%" in spec and not re.search("%[^YmdHMS]", spec):
            return re.sub("%.", "[0-9]{2}", re.escape(spec).replace("%Y", "[0-9]{4}"))
        if spec in ("", "s"):
            return "[^/]+"
        raise InputError(
            f"The field {name!r} of {self.pattern!r} has the unknown type {spec!r}. Leave the type out for "
            "text, or use d for an integer, or %Y, %m, %d, %H, %M and %S for a date or time."
        )

    def key(self, name: str) -> Key | None:
        one, other = self._longest.fullmatch(name), self._shortest.fullmatch(name)
        if not one or not other:
            return None
        if one.groups() != other.groups():
            raise InputError(
                f"{self.pattern!r} can read {name!r} as {one.groups()} or as {other.groups()}. "
                "Type the numeric fields, as {store:d}, or rename the file."
            )
        try:
            return tuple(map(_typed, one.groups(), self.specs.values()))
        except ValueError as error:
            raise InputError(f"{name!r} does not fit {self.pattern!r}: {error}. Rename the file.") from error


def _typed(text: str, spec: str) -> str | int | date:
    if "%" in spec:
        time = datetime.strptime(text, spec)
        return time if "%H" in spec else time.date()
    return int(text) if spec.endswith("d") else text
