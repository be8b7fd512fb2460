"""Read and write the tables that commands take: Parquet or CSV, here or in a store."""

import csv
import io
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.cli import limits
from mlflow_spark_groups.cli.cells import Parser, Sheet
from mlflow_spark_groups.cli.options import CsvFormat
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.compiled.layout import unflatten
from mlflow_spark_groups.errors import InputError, MissingFileError
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.pack.index import key_names
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.report.spreadsheet import write_csv
from mlflow_spark_groups.storage.redaction import redact
from mlflow_spark_groups.storage.store import Store

PARQUET = (".parquet", ".pq")
HEADER_WITHIN = 50  # rows
BATCH_ROWS = 500  # held as Python strings at a time
SEPARATORS = ",;\t|"
STAND_IN = "\x1f"  # for a separator of several characters, which the csv module does not take


def is_parquet(uri: str) -> bool:
    """Whether a name is that of a Parquet file or of a folder."""
    return uri.lower().endswith((*PARQUET, "/")) or Path(uri).is_dir()


def read_sheet(uri: str, needed: Sequence[str], csv_format: CsvFormat) -> Sheet:
    """Read a file, or a folder of Parquet files, that must have the ``needed`` columns."""
    with TemporaryDirectory() as scratch:
        path, shown = _local_copy(uri, Path(scratch)), redact(uri)
        sheet = _read_parquet(shown, path) if is_parquet(uri) else _read_csv(shown, path, needed, csv_format)
    _require_columns(shown, sheet.table.column_names, needed)
    sheet.decimal = csv_format.decimal
    return sheet


def read_for_packs(
    packs: Sequence[Pack], uri: str, csv_format: CsvFormat, others: Sequence[Column] = ()
) -> tuple[Sheet, pa.Table]:
    """A file as it is, and with the packs' columns in the types that they had in training, and ``others`` in theirs."""
    needed = [*(column for pack in packs for column in pack.spec.inputs), *others]
    sheet = read_sheet(uri, list(dict.fromkeys(column.name for column in needed)), csv_format)
    parsers = {column.name: sheet.parser_for(column) for column in others}
    for pack in packs:
        parsers |= _parsers(pack, sheet)
    return sheet, sheet.typed(parsers)


def _parsers(pack: Pack, sheet: Sheet) -> dict[str, Parser]:
    spec = pack.spec
    parsers: dict[str, Parser] = {column.name: sheet.order for column in spec.order_by}
    parsers |= {column.name: sheet.parser_for(column) for column in spec.features}
    if unrecorded := {c.name for c in spec.features if c.type == "any"}.intersection(sheet.untyped):
        parsers |= dict.fromkeys(unrecorded & _encoded_text(pack), sheet.text)
    for key, stored in zip(spec.keys, key_names(len(spec.keys)), strict=True):
        if key.type == "string" and key.name in sheet.untyped:
            parsers[key.name] = partial(sheet.text_key, known=pack.groups([stored])[stored])
        else:
            parsers[key.name] = partial(sheet.as_type, kind=key.arrow)
    return parsers


def _encoded_text(pack: Pack) -> set[str]:
    """The features that the first model, if it compiled, looks up as text."""
    entry, inputs = entries.from_table(pack.block(0), 0), pack.spec.program_inputs
    # An MLeap bundle spells numeric categories as text too, so its words prove nothing.
    if entry.flat is None or frameworks.named(entry.kind).self_scoring:
        return set()
    steps = unflatten(entry.flat).steps
    return {inputs[i] for step in steps if step.words for i in step.sources if i < len(inputs)}


def _local_copy(uri: str, scratch: Path) -> Path:
    """The path of a local file or folder. A remote one, a folder if it ends in "/", is fetched first."""
    if not re.match(r"[a-z][a-z0-9-]+:/", uri):
        if not Path(uri).exists():
            raise MissingFileError(f"There is no file or folder {Path(uri).absolute()}. Check the path.")
        if Path(uri).is_file() or Path(uri).is_dir():
            return Path(uri)
        with open(uri, "rb") as pipe, open(copy := scratch / Path(uri).name, "wb") as file:
            shutil.copyfileobj(pipe, file)  # it is measured and then read, and a pipe gives its bytes once
        return copy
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


def check_output(uri: str | None) -> None:
    if uri and not uri.lower().endswith((".csv", *PARQUET)):
        raise InputError(f"Cannot tell the format of the output {uri!r}. End its name in .csv or .parquet.")


def write_table(table: pa.Table, uri: str) -> None:
    """Write Parquet or CSV, as the name's ending says. The file appears whole or not at all."""
    folder, slash, name = uri.rpartition("/")
    sink = io.BytesIO()
    (pq.write_table if is_parquet(uri) else write_csv)(table, sink)
    Store(folder + slash or ".").put(name, sink.getvalue())


def _read_parquet(uri: str, path: Path) -> Sheet:
    try:
        found = ds.dataset(path, partitioning="hive" if path.is_dir() else None)
        if not found.files:
            raise InputError(f"{uri} holds no Parquet file. Name a file, or a folder that has some.")
        # Left to itself, Arrow takes the first file's schema, and reads the folder "store=007" as the number 7.
        schemas = [fragment.physical_schema for fragment in found.get_fragments()]
        in_files = set(chain.from_iterable(schema.names for schema in schemas))
        limits.check_columns(uri, len(in_files))
        in_first = set(schemas[0].names)
        in_folders = pa.schema({name: pa.string() for name in found.schema.names if name not in in_first})
        limits.check_parquet(uri, found.files, len(in_files.union(in_folders.names)))
        _require_columns(uri, schemas[0].names, [])
        schema = _union(uri, [*schemas, in_folders])
        found = ds.dataset(path, schema, partitioning=ds.partitioning(in_folders, flavor="hive"))
        return Sheet(uri, found.to_table(), in_folders.names)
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


def _read_csv(uri: str, path: Path, needed: Sequence[str], csv_format: CsvFormat) -> Sheet:
    """The named columns under the header, as text."""
    stated = (csv_format.delimiter or "").replace(r"\t", "\t")
    with _unpacked(path) as stream:
        limits.check_csv(uri, stream, stated.encode()[-1:] or SEPARATORS.encode())
    text = _decode(uri, path, csv_format.encoding)
    text, delimiters = (text.replace(stated, STAND_IN), STAND_IN) if len(stated) > 1 else (text, stated)
    names, header_row, delimiter = _find_header(uri, text[: 1 << 22], delimiters or SEPARATORS, needed)
    named = [i for i, name in enumerate(names) if name]  # pandas and R write their row index without a name
    schema, width = pa.schema({names[i]: pa.string() for i in named}), named[-1] + 1

    if ' "' in text or '" ' in text:  # the csv module allows no spaces around a cell's quotes
        text = re.sub(rf'(?<![^\r\n{re.escape(delimiter)}]) ?("(?:[^"]|"")*+") *', r"\1", text)
    rows, batches = (
        islice(_rows(uri, text, delimiter, strict=True), header_row + 1, None),
        list[pa.RecordBatch](),
    )
    while batch := list(islice(rows, BATCH_ROWS)):
        for number, row in enumerate(batch, len(batches) * BATCH_ROWS + 1):
            if len(row) != width and (len(row) < width or "".join(row[width:]).strip()):
                raise InputError(
                    f"Data row {number} of {uri} has {len(row)} cells, [{_listing(row)}], and the header has {width}. "
                    "Mend or delete the row, and put quotes around any cell that holds the separator."
                )
        columns = list(zip(*batch, strict=False))
        batches.append(pa.record_batch([columns[i] for i in named], schema))
    table = pa.Table.from_batches(batches, schema).combine_chunks()
    if delimiter == STAND_IN:
        table = pa.table(
            [pc.replace_substring(cells, STAND_IN, stated) for cells in table.columns], schema.names
        )
    return Sheet(uri, table, schema.names, delimiter)


def _find_header(uri: str, text: str, delimiters: str, needed: Sequence[str]) -> tuple[list[str], int, str]:
    """The names, position and separator of the first row that has the most needed names."""
    rows = [
        (_as_needed([cell.strip() for cell in row], needed), at, delimiter)
        for delimiter in delimiters
        for at, row in enumerate(islice(_rows(uri, text, delimiter, strict=False), HEADER_WITHIN))
    ]
    if not rows:
        raise InputError(f"{uri} is empty. It needs a header row with {_listing(needed)}, then data.")
    names, at, delimiter = max(rows, key=lambda row: (len(set(needed) & set(row[0])), -row[1], len(row[0])))
    limits.check_columns(uri, len(names))
    if len(names) == 1 and not set(needed) <= set(names):
        raise InputError(
            f"{uri} reads as one column, starting with {names[0][:80]!r}, and needs {_listing(needed)}. "
            "Name the separator with --delimiter."
        )
    _require_columns(uri, [name for name in names if name], needed)
    return names, at, delimiter


def _unpacked(path: Path) -> pa.NativeFile:
    return pa.input_stream(path.open("rb"), {".gz": "gzip", ".zst": "zstd"}.get(path.suffix.lower()))


def _decode(uri: str, path: Path, encoding: str) -> str:
    with _unpacked(path) as stream:
        data = stream.read()
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"Line {line} of {uri} is not {encoding}: it has {data[error.start : error.end]!r}. "
            "Name the file's encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from error


def _rows(uri: str, text: str, delimiter: str, strict: bool) -> Iterator[list[str]]:
    """The rows that are not blank. DuckDB would drop all rows after an unclosed quote, without an error."""
    csv.field_size_limit(2**31 - 1)  # the default refuses a cell of more than 128 kB
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")
    reader, done = csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=not strict), 0
    try:
        for row in reader:
            done = reader.line_num
            if strict and len(row) > limits.MOST_COLUMNS:
                limits.check_columns(f"Line {done} of {uri}", len(row))
            if "".join(row).strip():
                yield row
    except csv.Error as error:
        lines.seek(0)
        raise InputError(
            f"Line {done + 1} of {uri}, {next(islice(lines, done, None)).rstrip()[:80]!r}, has a stray quote. "
            "Save the file with every quote closed, and doubled inside a cell."
        ) from error


def _as_needed(names: list[str], needed: Sequence[str]) -> list[str]:
    """Respell the names that differ from a needed one only in letter case, unless that leaves a doubt."""
    wanted, uses = Counter(map(str.casefold, set(needed))), Counter(map(str.casefold, names))
    spelling = {
        name.casefold(): name for name in needed if wanted[name.casefold()] == uses[name.casefold()] == 1
    }
    return [spelling.get(name.casefold(), name) for name in names]


def _require_columns(uri: str, names: Sequence[str], needed: Sequence[str]) -> None:
    counts = Counter(names)
    if missing := [name for name in needed if name not in counts]:
        raise InputError(
            f"{uri} has no column {_listing(missing)}. Its columns are {_listing(names)}. Rename one, or name another."
        )
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"{uri} has more than one column named {_listing(repeated)}. Rename or delete one.")


def _listing(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
