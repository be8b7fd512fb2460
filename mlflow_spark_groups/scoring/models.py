"""Fitted models out of a pack."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path
from typing import Any

from mlflow_spark_groups import bootstrap, frameworks
from mlflow_spark_groups.errors import GroupsError, ScoringError
from mlflow_spark_groups.frameworks import entries, pickling
from mlflow_spark_groups.pack import code
from mlflow_spark_groups.pack.columns import names
from mlflow_spark_groups.pack.manifest import FUNCTIONS, USER_CODE
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring.own import Predictor

_OVERHEAD = 4096  # bytes of Python objects around a model's arrays, roughly


def _entry(pack: Pack, number: int) -> entries.Entry:
    block = int(pack.block_of(number))
    return entries.from_table(pack.block(block), number - int(pack.block_starts[block]))


def _provide_code(pack: Pack) -> None:
    def unpack() -> tuple[Path, int]:
        return bootstrap.unpack(pack.read_file(USER_CODE) or b""), _OVERHEAD

    # Another version's bytecode crashes the interpreter.
    if pack.manifest.python not in (None, pickling.PYTHON):
        raise ScoringError(
            f"The pack holds code from a notebook or script for Python {pack.manifest.python}, and this is Python "
            f"{pickling.PYTHON}. Use that version, or put the code in a module and log again with code_paths."
        )
    if pack.manifest.file(USER_CODE):
        pickling.require_unpickling_allowed()
        code.activate(pack.cached(USER_CODE, unpack))


def version_changes(pack: Pack) -> str:
    """A sentence on the libraries whose versions differ from those that wrote the pack's pickles."""
    changes = []
    for name, logged in pack.manifest.libraries.items():
        try:
            installed = metadata.version(name)
        except metadata.PackageNotFoundError:
            installed = "not installed"
        if installed != logged:
            changes.append(f"{name} was {logged} and is {installed} here")
    return (
        f"Since the pack was made, {'; '.join(changes)}. Install the versions in its requirements.txt."
        if changes
        else ""
    )


def _decode(pack: Pack, entry: entries.Entry) -> Any:
    if entry.data is None:
        raise ScoringError(
            "This pack was made with scoring_only=True, so it holds no model objects. Use predict."
        )
    try:
        if frameworks.named(entry.kind).pickled:
            _provide_code(pack)
        return entries.decode(entry)
    except GroupsError:
        raise
    except Exception as error:
        remedy = version_changes(pack) or "Install what it needs, or log it again with code_paths."
        raise ScoringError(
            f"A model could not be loaded: {type(error).__name__}: {error}. {remedy}"
        ) from error


def load(pack: Pack, number: int) -> Any:
    """A new copy of an entry's model, which the caller may change."""
    return _decode(pack, _entry(pack, number))


def functions(pack: Pack) -> dict[str, Any]:
    def make() -> tuple[dict[str, Any], int]:
        data = pack.read_file(FUNCTIONS)
        return (_decode(pack, entries.Entry("pickle", None, (), data)), len(data)) if data else ({}, 1)

    return pack.cached(FUNCTIONS, make)


def predictor(pack: Pack, number: int) -> Predictor:
    def make() -> tuple[Predictor, int]:
        entry = _entry(pack, number)
        settings = pack.spec.settings | functions(pack)
        made = Predictor.of(_decode(pack, entry), settings, entry.classes, names(pack.spec.features))
        return made, 2 * entry.nbytes + _OVERHEAD

    found = pack.cached(("model", number), make)
    if found.framework.pickled:  # a switch that was thrown since holds for cached models too
        pickling.require_unpickling_allowed()
    return found


def has_own_method(pack: Pack, number: int) -> bool:
    """Whether a compiled entry could also be scored by the model that it was compiled from."""
    if pack.spec.scoring_only:
        return False
    return not (pickling.forbidding_switch() and frameworks.named(_entry(pack, number).kind).pickled)
