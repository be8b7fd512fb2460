"""Read and write the tables that commands take: Parquet or CSV, here or in a store."""

import glob
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from mlflow_spark_groups.errors import InputError, MissingFileError
from mlflow_spark_groups.report.spreadsheet import write_csv
from mlflow_spark_groups.storage.redaction import redact
from mlflow_spark_groups.storage.store import Store

PARQUET = (".parquet", ".pq")
HEADER_WITHIN = 50
# Cells come as text, and the header as a row, because the sniffer's own guesses lose data: it reads the key
# "#1" as a comment and "1e3" as a number. No cell is null, so a null is padding and marks a short row.
_READ_CSV = """
    FROM read_csv($path, all_varchar = true, header = false, comment = '', quote = '"', escape = '"',
        null_padding = true, nullstr = chr(1), parallel = false, hive_partitioning = false {delimiter})
"""


@dataclass
class Sheet:
    """A file's rows. ``untyped`` names the columns that the file could only give as text."""

    source: str
    table: pa.Table
    untyped: set[str] = field(default_factory=set)
    semicolons: bool = False


def is_parquet(uri: str) -> bool:
    """Whether a name is that of a Parquet file or of a folder."""
    return uri.lower().endswith((*PARQUET, "/")) or Path(uri).is_dir()


def is_remote(uri: str) -> bool:
    return re.match(r"[a-z][a-z0-9-]+:/", uri) is not None


def read_sheet(uri: str, needed: Sequence[str], delimiter: str | None = None) -> Sheet:
    """Read a file, or a folder of Parquet files, that must have the ``needed`` columns."""
    with TemporaryDirectory() as scratch:
        path = _local_copy(uri, Path(scratch))
        shown = redact(uri)
        sheet = _read_parquet(shown, path) if is_parquet(uri) else _read_csv(shown, path, needed, delimiter)
    _require_columns(shown, sheet.table.column_names, needed)
    return sheet


def _local_copy(uri: str, scratch: Path) -> Path:
    """The path of a local file or folder. A remote one, a folder if it ends in "/", is fetched first."""
    if not is_remote(uri):
        if not Path(uri).exists():
            raise MissingFileError(f"There is no file or folder {Path(uri).absolute()}. Check the path.")
        return Path(uri)
    folder, _, name = uri.rpartition("/")
    store = Store(folder)
    for each in [name] if name else store.list():
        target = scratch / each
        if target.resolve().is_relative_to(scratch.resolve()):  # a bucket may hold any name
            target.parent.mkdir(parents=True, exist_ok=True)
            store.download(each, target)
    return scratch / name


def to_pandas(table: pa.Table) -> pd.DataFrame:
    """Integers stay integers beside a null: as floats, large keys would run together."""
    exact = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}.get
    columns = (
        column.to_pandas(types_mapper=exact if column.null_count else None) for column in table.columns
    )
    return pd.DataFrame(dict(zip(table.column_names, columns, strict=True)))


def write_table(table: pa.Table, uri: str) -> None:
    """Write Parquet or CSV, as the name's ending says. The file appears whole or not at all."""
    folder, slash, name = uri.rpartition("/")
    Store(folder + slash or ".").put(name, table_bytes(table, parquet=is_parquet(uri)))


def table_bytes(table: pa.Table, *, parquet: bool) -> bytes:
    sink = pa.BufferOutputStream()
    (pq.write_table if parquet else write_csv)(table, sink)
    return sink.getvalue().to_pybytes()


def _read_parquet(uri: str, path: Path) -> Sheet:
    try:
        found = ds.dataset(path, partitioning="hive" if path.is_dir() else None)
        if not found.files:
            raise InputError(f"{uri} holds no Parquet file. Name a file, or a folder that has some.")
        # Left to itself, Arrow takes the first file's schema, and reads the folder "store=007" as the number 7.
        schemas = [fragment.physical_schema for fragment in found.get_fragments()]
        in_folders = pa.schema(
            {name: pa.string() for name in found.schema.names if name not in schemas[0].names}
        )
        _require_columns(uri, schemas[0].names, [])
        schema = _union(uri, [*schemas, in_folders])
        found = ds.dataset(path, schema, partitioning=ds.partitioning(in_folders, flavor="hive"))
        return Sheet(uri, found.to_table(), set(in_folders.names))
    except pa.ArrowException as error:
        raise InputError(
            f"{uri} cannot be read as Parquet: {error}. Its files must be whole, and agree on each column's type."
        ) from error


def _union(uri: str, schemas: list[pa.Schema]) -> pa.Schema:
    """Every column of any schema, in a type that holds all its values."""
    types: dict[str, set[pa.DataType]] = {}
    for column in chain.from_iterable(schemas):
        types.setdefault(column.name, set()).add(column.type)
    for name, kinds in types.items():
        if not all(map(pa.types.is_dictionary, kinds)):  # Arrow does not merge categories with plain values
            types[name] = {kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds}
        if any(map(pa.types.is_decimal, kinds)) and any(map(pa.types.is_floating, kinds)):
            raise InputError(
                f"{name!r} is a decimal in some files of {uri} and a float in others. Use one type."
            )
    columns = [pa.schema({name: kind}) for name, kinds in types.items() for kind in sorted(kinds, key=str)]
    return pa.unify_schemas(columns, promote_options="permissive")


def _read_csv(uri: str, path: Path, needed: Sequence[str], delimiter: str | None) -> Sheet:
    values = {"path": glob.escape(str(path.absolute()))} | ({"delimiter": delimiter} if delimiter else {})
    query = _READ_CSV.format(delimiter=", delim = $delimiter" if delimiter else "")
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            connection.execute("SET enable_progress_bar = false")
            cells = pa.table(connection.sql(query, params=values))
    except duckdb.Error as error:
        cause = re.split(r"Possible |The search space", str(error))[0].partition("Error: ")[2]
        raise InputError(
            f"{uri} cannot be read as CSV: {' '.join(cause.split()).rstrip('.')}. Save it as CSV in UTF-8, "
            "with one kind of line ending, every quote closed and as many cells in each row as in the header."
        ) from error
    with path.open("rb") as file:
        semicolons = b";" in file.read(1024)
    table = _below_header(uri, cells, needed)
    return Sheet(uri, table, set(table.column_names), semicolons)


def _below_header(uri: str, cells: pa.Table, needed: Sequence[str]) -> pa.Table:
    """The named columns under the first row that has the needed names, without blank rows."""
    filled = np.array([_filled(column) for column in cells.columns], bool)
    written = filled.any(axis=0)
    cells, filled = cells.filter(written), filled[:, written]
    if not len(cells):
        raise InputError(f"{uri} is empty. It needs a header row with {_listing(needed)}, then data.")
    top = [
        _as_needed([cell.strip() for cell in row.values() if cell is not None], needed)
        for row in cells.slice(0, HEADER_WITHIN).to_pylist()
    ]
    at = max(range(len(top)), key=lambda i: (len(set(needed) & set(top[i])), -i))
    # A copy, not a slice: in some releases of Arrow (21 is one), if_else turns sliced text into zeros.
    names, rows = top[at], cells.take(pa.array(range(at + 1, len(cells)), pa.int64()))
    if len(names) == 1 and not set(needed) <= set(names):
        raise InputError(
            f"{uri} reads as one column, starting with {names[0][:80]!r}, and needs {_listing(needed)}. "
            "Make sure that each row has as many cells as the header, or name the separator with --delimiter."
        )
    _require_columns(uri, [name for name in names if name], needed)

    width = max(i for i, name in enumerate(names) if name) + 1
    ragged = filled[width:, at + 1 :].any(axis=0) | pc.is_null(rows.column(width - 1)).to_numpy()
    if ragged.any():
        row = int(ragged.argmax())
        found = [cell for cell in rows.slice(row, 1).to_pylist()[0].values() if cell is not None]
        raise InputError(
            f"Data row {row + 1} of {uri} has {len(found)} cells, {found}, and the header has {width}. "
            "Mend or delete the row, and put quotes around any cell that holds the separator."
        )
    # A column with no name is the row index that pandas and R write.
    return pa.table({name: rows.column(i) for i, name in enumerate(names) if name})


def _as_needed(names: list[str], needed: Sequence[str]) -> list[str]:
    """Respell the names that differ from a needed one only in letter case, unless that leaves a doubt."""
    wanted, uses = Counter(map(str.casefold, set(needed))), Counter(map(str.casefold, names))
    spelling = {
        name.casefold(): name for name in needed if wanted[name.casefold()] == uses[name.casefold()] == 1
    }
    return [spelling.get(name.casefold(), name) for name in names]


def _filled(column: pa.ChunkedArray) -> np.ndarray:
    return pc.fill_null(pc.not_equal(pc.utf8_trim_whitespace(column), ""), False).to_numpy()


def _require_columns(uri: str, names: Sequence[str], needed: Sequence[str]) -> None:
    if missing := [name for name in needed if name not in names]:
        raise InputError(
            f"{uri} has no column {_listing(missing)}. Its columns are {_listing(names)}. Rename one, or name another."
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{uri} has more than one column named {_listing(repeated)}. Rename or delete one.")


def _listing(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
