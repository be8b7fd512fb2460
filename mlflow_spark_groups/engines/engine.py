"""What training asks of pandas or of Spark."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

import pyarrow as pa

from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.shards import Put
from mlflow_spark_groups.storage.store import Store

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import DataFrame

Frame: TypeAlias = "pd.DataFrame | DataFrame"
Result = TypeVar("Result")
NO_ROWS = "The data has no rows. Check the filters that made it."


class TaskLink(NamedTuple):
    """What a task gets from its engine, beside its rows."""

    put: Put
    on_progress: Callable[[int, int], object]  # takes the groups just finished, and their rows
    follows_crash: bool = False  # whether a process of this job has died


GroupWork = Callable[[Iterable[pa.RecordBatch], TaskLink], Result]


class Marker(NamedTuple):
    """A step before rows are grouped. It keeps some of the rows, and appends an int16 column to them.

    It gets them as work on whole keys would with this ``max_rows``, and passes on any column that it does not know.
    """

    mark: Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]
    column: str
    max_rows: int | None


class Grouping(NamedTuple):
    """Rows are grouped by the first ``depth`` of ``keys``. The work will sample groups down to ``max_rows``."""

    keys: list[Column]
    depth: int
    max_rows: int | None
    seed: int
    marker: Marker | None = None


class Pass(NamedTuple):
    """Work on whole groups that has not started. Only an engine reads ``rows``, of which there are ``size``."""

    rows: Any
    size: int
    work: GroupWork[Any]
    label: str | None


@dataclass(frozen=True)
class Source:
    """A pack as tasks can read it."""

    pack: Pack

    def open(self) -> Pack:
        return self.pack


class Engine(Protocol):
    """Where a ``label`` is not None, a progress bar shows it."""

    df: Any
    columns: list[str]
    ignores_case: bool
    keeps_order: bool

    def read(self, names: list[str], keys: list[str]) -> dict[str, tuple[pa.DataType, object]]:
        """Choose the columns that the other methods work on. Gives each one's type, and any pandas dtype."""

    def array_length(self, name: str) -> int | None:
        """The length of the first array in a column."""

    def is_binary(self, name: str) -> bool:
        """Whether a column holds nothing but 0, 1 and null."""

    def labels(self, name: str, most: int) -> list[Any] | None:
        """The distinct values of a column but for null, or None if there are more than ``most``."""

    def count_groups(self, keys: list[Column]) -> int:
        """Roughly, and the same on every run."""

    def distinct_keys(self, keys: list[Column]) -> list[pa.Array]: ...

    def longest_series(self, keys: list[Column], time: str, count: int, periods: int) -> list[pa.Array]:
        """The latest times, in any order, of the ``count`` longest groups."""

    def means(self, keys: list[Column], time: str, target: str, features: list[str]) -> Engine:
        """An engine with one row for each value of these keys and of the time: the means of its finite numbers."""

    def share(self, pack: Pack) -> Source: ...

    def by_group(self, work: GroupWork[Any], grouping: Grouping, label: str | None) -> Pass:
        """A pass that runs ``work`` once per task, on whole groups, with each group's rows together."""

    def run(self, passes: Sequence[Pass], store: Store) -> Iterator[list[Any]]:
        """The tasks' results, pass by pass. The passes may run at once, and then show the first one's label."""

    def map_parts(
        self, work: Callable[[pa.Table, Put], Result], table: pa.Table, store: Store, label: str | None
    ) -> list[Result]:
        """Cut a table into consecutive parts, and run ``work`` on each."""
