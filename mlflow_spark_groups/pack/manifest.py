"""The manifest: what a pack holds, and the checksums of its files. Writing it commits the pack."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import MISSING, asdict, dataclass, field, fields
from functools import cached_property
from typing import Any, TypeVar

from mlflow_spark_groups.columns.column import Column, parts_of
from mlflow_spark_groups.errors import DamagedPackError, InputError
from mlflow_spark_groups.pack.old.columns import upgrade
from mlflow_spark_groups.pack.sizes import json_items

FORMAT = 2  # that this release writes; it reads every earlier one
MANIFEST = "manifest.json"
GROUPS = "groups.parquet"
FUNCTIONS = "functions.pkl"
USER_CODE = "code.zip"
DEFINITIONS = "definitions.pkl"
SHARDS = "shards"
WIDENED = "widened"  # a shard's column: the integer columns that a model was fitted on as floats, in JSON
CHUNK = 1 << 17  # bytes under one checksum
DIGEST = 32  # hexadecimal digits of a checksum
LONGEST_MANIFEST = 1 << 29  # bytes; a GiB of shards takes about 280 kB
MOST_ITEMS = 1 << 23  # JSON values and keys in a manifest
MOST_GROUPS = 50_000_000  # with fallbacks
_FILE_NAME = re.compile(r"([\w-]+/)?[\w-]+\.\w+")  # which cannot lead out of the pack
T = TypeVar("T")


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST]


@dataclass(frozen=True)
class File:
    name: str
    size: int
    digests: str  # of each chunk, end to end
    blocks: list[int] = field(default_factory=list)  # of a shard: the entries in each row group

    @classmethod
    def of(cls, name: str, data: bytes, blocks: list[int] | None = None) -> File:
        view = memoryview(data)
        digests = "".join(digest(view[start : start + CHUNK]) for start in range(0, len(data), CHUNK))
        return cls(name, len(data), digests, blocks or [])


@dataclass(frozen=True)
class Spec:
    """How a pack's models are called."""

    keys: list[Column]
    features: list[Column]
    outputs: list[Column] = field(default_factory=list)  # of `method`, or a classifier's label
    classes: list[Any] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)  # empty unless the pack was trained here
    order_by: list[Column] = field(
        default_factory=list
    )  # in which a model gets its rows, where that can matter
    optional_order: list[Column] = field(default_factory=list)  # the same, but only used if the data has it
    has_predict: bool = False  # whether the user's function, and not a model's method, predicts
    functions_digest: int | None = None  # changes when the code of the user's functions does
    method: str = "predict"
    # Of models that neither regress nor classify, the outputs of each method. Those of `transform` have names.
    methods: dict[str, list[Column]] = field(default_factory=dict)
    on_unknown: str = "error"
    whole_groups: bool = False  # whether a row's prediction depends on the other rows of its group
    scoring_only: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # for the models' framework
    select: str = ""  # the metric that the models were judged by, on held-out rows
    pool: list[float] = field(default_factory=list)  # k of the weight n / (n + k), for level 1 and on
    interval: float | None = None  # the coverage of the prediction intervals
    freq: str = ""  # the step of the series, in a pack of forecasters

    @property
    def only_transforms(self) -> bool:
        """Whether the method is ``transform`` because the models have no ``predict``, and not by choice."""
        return self.method == "transform" and "transform" in self.methods and "predict" not in self.methods

    @cached_property
    def inputs(self) -> list[Column]:
        """The columns that scoring needs."""
        by_name: dict[str, Column] = {}
        for column in (*self.keys, *self.features, *self.order_by):
            by_name.setdefault(column.name, column)
        return list(by_name.values())

    @cached_property
    def model_features(self) -> list[Column]:
        """The features as models get them, with a spread array as its parts."""
        return parts_of(self.features)

    @cached_property
    def shown(self) -> list[Column]:
        """The columns that a model's method, or the predict function, is called with."""
        features = {column.name: column for column in self.features}
        return [features.get(c.name, c) for c in self.inputs] if self.has_predict else self.features

    @cached_property
    def program_inputs(self) -> list[str]:
        return [column.name for column in self.model_features for _ in range(column.width or 1)]


@dataclass(frozen=True)
class Manifest:
    spec: Spec
    files: list[File]  # the groups table, then any functions and user code
    shards: list[File]
    # Per column (level, then keys): its value at each page's first row, as text.
    pages: list[list[str | None]]
    counts: dict[str, int]  # groups by status, and `fallbacks`, `entries`, `compiled`, `pooled`
    libraries: dict[str, str]  # distribution -> version, for those that the pickles need
    python: str | None  # the version whose bytecode the pickles hold, if they hold any
    facts: dict[str, str]  # how the pack was made, for people
    records: list[File] = field(default_factory=list)  # beside each shard, the records of its groups
    requires: list[str] = field(default_factory=list)  # features that a reader must know; there are none yet
    format: int = FORMAT

    @property
    def all_files(self) -> list[File]:
        return [*self.files, *self.shards, *self.records]

    def file(self, name: str) -> File | None:
        return next((file for file in self.files if file.name == name), None)

    @property
    def group_rows(self) -> int:
        """The rows of the groups table."""
        return sum(self.counts[part] for part in ("ok", "failed", "rejected", "fallbacks"))

    def to_bytes(self) -> bytes:
        data = json.dumps(asdict(self), separators=(",", ":")).encode()
        if fault := _json_fault(data) or self._fault():
            raise InputError(f"This pack's manifest {fault}. Divide the groups among several packs.")
        return data

    def _fault(self) -> str | None:
        for file in self.all_files:
            if not _FILE_NAME.fullmatch(file.name):
                return f"lists {file.name!r}, which cannot be a file of a pack"
            if len(file.digests) != -(-file.size // CHUNK) * DIGEST:
                return f"gives {file.name} {file.size:,} bytes and {len(file.digests) // DIGEST:,} checksums"
        if self.group_rows > MOST_GROUPS:
            return f"counts {self.group_rows:,} groups and fallbacks, and the limit is {MOST_GROUPS:,}"
        return None

    @classmethod
    def parse(cls, data: bytes, where: str) -> Manifest:
        if fault := _json_fault(data):
            raise DamagedPackError(f"{MANIFEST} of {where} {fault}. Restore the pack.")
        try:
            found = json.loads(data)
            require_known_format(found["format"], where)
            if features := found.get("requires"):
                raise DamagedPackError(
                    f"The pack at {where} requires {features}. Upgrade mlflow-spark-groups."
                )
            spec = found["spec"]
            for part in spec.keys() & {"keys", "features", "outputs", "order_by", "optional_order"}:
                columns = (
                    [upgrade(c, part == "keys") for c in spec[part]] if found["format"] == 1 else spec[part]
                )
                spec[part] = [_with_known_fields(Column, column) for column in columns]
            for outputs in spec.get("methods", {}).values():
                outputs[:] = [_with_known_fields(Column, column) for column in outputs]
            for part in found.keys() & {"files", "shards", "records"}:
                found[part] = [_with_known_fields(File, file) for file in found[part]]
            manifest = _with_known_fields(cls, found | {"spec": _with_known_fields(Spec, spec)})
            fault = manifest._fault()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedPackError(
                f"{MANIFEST} of {where} is not a manifest ({error!r}). Restore it."
            ) from error
        if fault:
            raise DamagedPackError(f"{MANIFEST} of {where} {fault}. Restore the pack.")
        return manifest


def _json_fault(data: bytes) -> str | None:
    if len(data) > LONGEST_MANIFEST:
        return f"is larger than the limit of {LONGEST_MANIFEST:,} bytes"
    if (items := json_items(data)) > MOST_ITEMS:
        return f"has {items:,} JSON values and keys, and the limit is {MOST_ITEMS:,}"
    return None


def _with_known_fields(kind: type[T], given: dict[str, Any]) -> T:
    """A later release may add fields, which this one ignores."""
    known = fields(kind)  # type: ignore[arg-type]
    if lacking := [
        f.name for f in known if f.name not in given and f.default is f.default_factory is MISSING
    ]:
        raise ValueError(f"a {kind.__name__.lower()} lacks the required {', '.join(lacking)}")
    return kind(**{f.name: given[f.name] for f in known if f.name in given})


def require_known_format(version: Any, where: str) -> None:
    if version not in range(1, FORMAT + 1):
        raise DamagedPackError(
            f"The pack at {where} has format version {version!r}, and this release reads up to {FORMAT}. "
            "Upgrade mlflow-spark-groups."
        )
