"""``checkpoint=``: finished groups kept in a folder, so that the same call need not fit them again.

A file's name holds a digest of the job's settings and the file's own checksum. A group's id covers its key and
its rows. So a damaged file, another job's file and a group that has changed are all passed over.
"""

from __future__ import annotations

import base64
import json
import logging
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.engines.engine import Engine
from mlflow_spark_groups.errors import GroupsError, InputError, MissingFileError, StorageError
from mlflow_spark_groups.pack import groups_table
from mlflow_spark_groups.pack.code import pickling
from mlflow_spark_groups.pack.manifest import FORMAT, Spec, digest
from mlflow_spark_groups.pack.shards import Put
from mlflow_spark_groups.pack.traits import Dependence, Traits
from mlflow_spark_groups.storage.store import Store
from mlflow_spark_groups.training.encoder import COMPILED_FORM, FAST_FIT, Withdrawn
from mlflow_spark_groups.training.job import Job
from mlflow_spark_groups.training.selection import HELD, TRIALS, Selection
from mlflow_spark_groups.training.task_result import ENTRY, TaskResult

FOLDER = "spark-groups-checkpoint"
SAVE_SECONDS = 15
SAVE_BYTES = 32 << 20
logger = logging.getLogger(__name__)


def _label(*facts: object) -> str:
    return digest(repr(facts).encode())[:16]


def _beside_records(table: pa.Table) -> list[str]:
    return [name for name in (*ENTRY, HELD, TRIALS) if name in table.column_names]


class Checkpoint:
    """The driver's view of one job's files."""

    def __init__(self, uri: str, job: Job) -> None:
        self._store, self._job = Store(uri), job
        if self._store.local_path and self._store.local_path.is_file():
            raise InputError(f"checkpoint is {uri!r}, which is a file. Give a folder.")
        self._prefix = (
            f"{FOLDER}/{_label(FORMAT, job.digest, job.binary, job.classes, job.kept_rows, pickling.PYTHON)}-"
        )
        self._marker = f"{self._prefix}{uuid.uuid4().hex}.marker"  # proves that a task sees this very folder
        self._store.put(self._marker, b"1")
        self._names = self._listed()

    def _listed(self) -> list[str]:
        return [name for name in self._store.list(FOLDER) if name.startswith(self._prefix)]

    @property
    def withdrawn(self) -> Withdrawn:
        """The shortcuts that failed their check in an earlier call, which this call might not check again."""
        pairs = ((name, shortcut) for name in self._job.candidates for shortcut in (COMPILED_FORM, FAST_FIT))
        return frozenset(pair for pair in pairs if self._withdrawal(pair) in self._names)

    def withdraw(self, pair: tuple[str | None, str]) -> None:
        self._store.put(self._withdrawal(pair), b"1")

    def _withdrawal(self, pair: tuple[str | None, str]) -> str:
        return f"{self._prefix}{_label(*pair)}.withdrawn"

    def level(self, engine: Engine, depth: int, withdrawn: Withdrawn, pack_store: Store) -> Saved:
        """Check the files of one level, and list their groups."""
        prefix = f"{self._prefix}{_label(depth, sorted(withdrawn, key=repr))}-"
        names = [name for name in self._names if name.startswith(prefix)]
        saved = Saved(self._store, self._marker, prefix, names)
        if not names:
            return saved
        parts = engine.map_parts(saved.read_ids, pa.table({"file": range(len(names))}), pack_store, None)
        by_file = [ids for part in parts for ids in part]
        ids, firsts = np.unique(np.concatenate(by_file), return_index=True)
        return replace(
            saved, ids=ids, files=np.repeat(np.arange(len(names)), list(map(len, by_file)))[firsts]
        )

    def remove(self) -> None:
        with suppress(GroupsError):  # the pack is logged by now
            self._store.discard(self._listed())
        if self._store.local_path:
            with suppress(OSError):
                (self._store.local_path / FOLDER).rmdir()


@dataclass(frozen=True)
class Saved:
    """One level's files, as tasks see them. The group ``ids[i]`` is in the file ``names[files[i]]``."""

    store: Store
    marker: str
    prefix: str
    names: list[str]
    ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    files: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def _require_reachable(self) -> None:
        try:
            self.store.get(self.marker)
        except StorageError as error:
            raise InputError(
                f"An executor cannot read the checkpoint {self.store}. Give a place that the driver and all "
                f"executors can read and write, such as a bucket. {error}"
            ) from None

    def _read(self, file: int) -> pa.Table | None:
        with suppress(MissingFileError):
            data = self.store.get(name := self.names[file])
            if name == f"{self.prefix}{digest(data)}.arrow":
                return pa.ipc.open_file(data).read_all()
        return None

    def read_ids(self, files: pa.Table, put: Put) -> list[np.ndarray]:
        self._require_reachable()
        tables = map(self._read, files["file"].to_pylist())
        return [self.ids[:0] if table is None else table["id"].to_numpy() for table in tables]

    def restore(self, engine: Engine, ids: np.ndarray, job: Job, store: Store) -> list[TaskResult]:
        """Copy these groups into the pack."""
        if job.progress:
            tqdm.write(f"Taking {len(ids):,} finished groups from the checkpoint.", sys.stderr)
        wanted = pa.table({"id": ids, "file": self.files[self.ids.searchsorted(ids)]}).sort_by("file")
        work = partial(self._restore_part, job.spec)
        return engine.map_parts(work, wanted, store, None)

    def _restore_part(self, spec: Spec, wanted: pa.Table, put: Put) -> TaskResult:
        result = TaskResult(put, spec)
        files, starts = np.unique(wanted["file"].to_numpy(), return_index=True)
        for file, ids in zip(files, np.split(wanted["id"].to_numpy(), starts[1:]), strict=True):
            if (table := self._read(file)) is None:
                raise StorageError(
                    f"{self.names[file]} in {self.store} changed during the job. Run it again."
                )
            facts = json.loads(table.schema.metadata[b"facts"])
            table = table.replace_schema_metadata().filter(np.isin(table["id"].to_numpy(), ids))
            traits, needs = Traits(), pickling.Needs()
            if labels := table.filter(table["status"].to_numpy() == "ok")["classes"].unique().to_pylist():
                classes = frozenset(label for text in labels for label in json.loads(text))
                outputs = tuple(Column(**output) for output in facts["outputs"])
                methods = {m: tuple(Column(**o) for o in listed) for m, listed in facts["methods"].items()}
                traits = Traits(outputs, classes, facts["method"], Dependence(facts["dependence"]), methods)
                needs |= set(facts["modules"])
                for key, text in facts["definitions"].items():
                    needs.add(pickling.Definition(key, base64.b64decode(text)))
            records = table.drop_columns([*_beside_records(table), "id"])
            result.add(table, records, traits, needs, facts["warnings"])
        return result.close()

    @contextmanager
    def writer(self) -> Iterator[Writer]:
        """Saves by the clock, since the next fit may take hours, and at the end, however that comes."""
        self._require_reachable()
        writer, done = Writer(self.store, self.prefix), threading.Event()

        def keep_saving() -> None:
            while not done.wait(SAVE_SECONDS):
                try:
                    writer.save()
                except StorageError as error:  # the groups wait for the next turn
                    logger.warning("%s", error)

        (thread := threading.Thread(target=keep_saving, daemon=True)).start()
        try:
            yield writer
        finally:
            done.set()
            thread.join()
            writer.save()


class Writer:
    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix, self._lock = store, prefix, threading.RLock()
        self._waiting: list[tuple[pa.Table, Selection]] = []
        self._bytes = 0

    def add(self, ids: np.ndarray, records: pa.Table, selection: Selection) -> None:
        """Failed groups are left out, so that they are tried again."""
        table = records.append_column("id", pa.array(ids))
        for name in _beside_records(selection.table):
            table = table.append_column(name, selection.table[name])
        if len(table := table.filter(selection.columns["status"] != "failed")):
            with self._lock:
                self._waiting.append((table, selection))
                self._bytes += table.nbytes
                if self._bytes > SAVE_BYTES:
                    self.save()

    def save(self) -> None:
        with self._lock:
            if not self._waiting:
                return
            tables, selections = zip(*self._waiting, strict=True)
            table = groups_table.join(tables).replace_schema_metadata({"facts": _facts(selections)})
            sink, options = (
                pa.BufferOutputStream(),
                pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False),
            )
            with pa.ipc.new_file(sink, table.schema, options=options) as file:
                file.write_table(table)
            data = sink.getvalue().to_pybytes()
            self._store.put(f"{self._prefix}{digest(data)}.arrow", data)
            self._waiting, self._bytes = [], 0


def _facts(selections: Iterable[Selection]) -> str:
    """What a pack needs to know of these models, in JSON. Their classes are in their own rows."""
    traits, needs, warnings = Traits(), pickling.Needs(), dict[str, str]()
    for selection in selections:
        traits |= selection.traits
        needs |= selection.needs
        warnings |= selection.warnings
    definitions = pickling.definitions_in(needs)
    return json.dumps(
        {
            "outputs": list(map(asdict, traits.outputs)),
            "method": traits.method,
            "methods": {name: list(map(asdict, outputs)) for name, outputs in traits.methods.items()},
            "dependence": traits.dependence,
            "modules": sorted(need for need in needs if isinstance(need, str)),
            "definitions": {key: base64.b64encode(data).decode() for key, data in definitions.items()},
            "warnings": warnings,
        }
    )
