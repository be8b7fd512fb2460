"""Fitted models out of a pack."""

from __future__ import annotations

import sys
from importlib import metadata
from typing import Any

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.compiled import layout
from mlflow_spark_groups.compiled.program import Link
from mlflow_spark_groups.errors import GroupsError, ScoringError
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.pack.code import pickling, restoring
from mlflow_spark_groups.pack.code.needs import stored_definitions
from mlflow_spark_groups.pack.manifest import DEFINITIONS, FUNCTIONS
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring.predictor import Predictor

_OVERHEAD = 4096  # bytes of Python objects around a model's arrays, roughly


def entry_of(pack: Pack, number: int) -> entries.Entry:
    block = int(pack.block_of(number))
    return entries.from_table(pack.block(block), number - int(pack.block_starts[block]))


def scope_of(pack: Pack) -> restoring.Scope:
    def make() -> tuple[restoring.Scope, int]:
        definitions = stored_definitions(pack)
        return restoring.Scope(definitions, pack.read_file), 2 * sum(
            map(len, definitions.values())
        ) + _OVERHEAD

    # Another version's bytecode crashes the interpreter.
    if pack.manifest.python not in (None, pickling.PYTHON):
        raise ScoringError(
            f"The pack holds code from a notebook or script for Python {pack.manifest.python}, and this is Python "
            f"{pickling.PYTHON}. Use that version, or put the code in a module and log again with code_paths."
        )
    pickling.require_unpickling_allowed()
    return pack.cached(DEFINITIONS, make)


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


def require_objects(pack: Pack) -> None:
    if pack.spec.scoring_only:
        raise ScoringError(
            "This pack was made with scoring_only=True, so it holds no model objects. Use predict."
        )


def _decode(
    pack: Pack, entry: entries.Entry, scope: restoring.Scope | None = None
) -> tuple[Any, restoring.Classes]:
    """An entry's model, and the user's classes that came with it."""
    require_objects(pack)
    try:
        if not frameworks.named(entry.kind).pickled:
            return entries.decode(entry), {}
        with (scope or scope_of(pack)).entered() as classes:
            return entries.decode(entry), classes
    except GroupsError:
        raise
    except Exception as error:
        remedy = version_changes(pack) or "Install what it needs, or log it again with code_paths."
        raise ScoringError(
            f"A model could not be loaded: {type(error).__name__}: {error}. {remedy}"
        ) from error


def load(pack: Pack, number: int) -> Any:
    """A new copy of an entry's model, which the caller may change."""
    entry = entry_of(pack, number)
    return frameworks.named(entry.kind).library_model(_decode(pack, entry)[0])


def _functions(pack: Pack, of_model: restoring.Classes) -> dict[str, Any]:
    """The pack's functions. A class that they share with a model is the model's, so that ``isinstance`` holds."""

    def loaded(known: restoring.Classes) -> tuple[dict[str, Any], restoring.Classes]:
        def make() -> tuple[tuple[dict[str, Any], restoring.Classes], int]:
            scope = restoring.Scope(scope_of(pack).definitions, pack.read_file, known)
            entry = entries.Entry("pickle", None, (), pack.read_file(FUNCTIONS))
            size = entry.nbytes + sum(map(len, scope.definitions.values()))
            return _decode(pack, entry, scope), size + _OVERHEAD

        return pack.cached((FUNCTIONS, *known.values()), make)

    if not pack.manifest.file(FUNCTIONS):
        return {}
    return loaded({name: of_model[name] for name in loaded({})[1] if name in of_model})[0]


def predictor(pack: Pack, number: int) -> Predictor:
    def make() -> tuple[Predictor, int]:
        entry = entry_of(pack, number)
        model, classes = _decode(pack, entry)
        settings = pack.spec.settings | _functions(pack, classes)
        if pack.spec.whole_groups:  # a network must not cut a group into batches
            settings["batch_size"] = sys.maxsize
        made = Predictor.of(model, settings, entry.classes, names(pack.spec.model_features))
        return made, 2 * entry.nbytes + _OVERHEAD

    found = pack.cached(("model", number), make)
    if found.framework.pickled:  # a switch that was thrown since holds for cached models too
        pickling.require_unpickling_allowed()
    return found


def only_votes(pack: Pack, number: int) -> bool:
    """Whether an entry is a compiled classifier that has no probabilities."""
    block = int(pack.block_of(number))
    bank, slot = pack.bank(block), number - int(pack.block_starts[block])
    if not bank.compiled[slot]:
        return False
    code, code_at = bank.arrays[:2]
    return bool(code[code_at[slot] + layout.LINK] >= Link.VOTE)


def has_own_method(pack: Pack, number: int) -> bool:
    """Whether a compiled entry could also be scored by the model that it was compiled from."""
    if pack.spec.scoring_only:
        return False
    return not (pickling.forbidding_switch() and frameworks.named(entry_of(pack, number).kind).pickled)
