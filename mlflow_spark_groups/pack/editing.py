"""Dropping groups from a pack, and merging two packs. Neither copies nor unpickles a model."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import Column
from mlflow_spark_groups.errors import InputError, UnknownGroupError
from mlflow_spark_groups.pack import carrying, compatibility, groups_table
from mlflow_spark_groups.pack.edited import EditedPack, Share, TableInMemory, shares_of
from mlflow_spark_groups.pack.index import keys_of
from mlflow_spark_groups.pack.manifest import GROUPS, USER_CODE, File, Manifest, Spec
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.traits import Traits

Keys = Sequence[pa.Array]  # one canonical array per key column


def drop(pack: Pack, keys: Keys) -> Pack:
    """The pack without these groups, and without each fallback that was fitted on no others."""
    table = pack.groups()
    is_dropped = _named(pack, table, keys, "this pack")
    is_left = _is_group(pack, table) & ~is_dropped
    if not (is_left & _has_model(table)).any():
        raise InputError("That would drop every group that has a model. Delete the logged model instead.")
    is_emptied = _above(pack, table, is_dropped) & ~_above(pack, table, is_left)
    note = f"dropped {is_dropped.sum():,} group(s)"
    return _assemble([(pack, table.filter(~is_dropped & ~is_emptied))], pack.spec, note)


def merge(pack: Pack, other: Pack, keys: Keys | None, other_uri: str) -> Pack:
    """The pack with these groups of the other; with ``keys`` None, all of them, and some of its fallbacks."""
    spec, ours, theirs = _common_spec(pack, other), pack.groups(), other.groups()
    our_row = pack.rows_of(theirs)
    if keys is None:
        comes = _has_model(theirs) | ~np.append(_has_model(ours), False)[our_row]
        # A fallback of ours stays as long as one of the groups that it was fitted on does.
        is_left = _is_group(pack, ours) & ~_marked(ours, our_row[comes])
        is_needed = _above(pack, ours, is_left) & _has_model(ours)
        comes &= ~np.append(is_needed, False)[our_row]
    else:
        comes = _named(other, theirs, keys, "the other pack")
        if len(lacking := theirs.filter(comes & ~_has_model(theirs))):
            raise UnknownGroupError(
                f"{len(lacking):,} of the keys have no model in the other pack, such as "
                f"{keyed.describe(spec.keys, keys_of(lacking, len(spec.keys)), 0)}, whose status is "
                f"{lacking['status'][0]}. Leave them out."
            )
    parts = [(pack, ours.filter(~_marked(ours, our_row[comes]))), (other, theirs.filter(comes))]
    note = f"merged {(comes & _is_group(other, theirs)).sum():,} group(s) of {other_uri or 'another pack'}"
    return _assemble(parts, spec, note)


# Rows of a pack's groups table, as masks


def _has_model(table: pa.Table) -> np.ndarray:
    return table["entry"].to_numpy() >= 0


def _is_group(pack: Pack, table: pa.Table) -> np.ndarray:
    return table["level"].to_numpy() == len(pack.spec.keys)


def _marked(table: pa.Table, rows: np.ndarray) -> np.ndarray:
    """True at these rows, among which -1 stands for none."""
    mask = np.zeros(len(table) + 1, bool)
    mask[rows] = True
    return mask[:-1]


def _above(pack: Pack, table: pa.Table, is_chosen: np.ndarray) -> np.ndarray:
    """The fallbacks of the chosen groups, at every level."""
    keys = [column.filter(is_chosen) for column in keys_of(table, len(pack.spec.keys))]
    return _marked(table, np.concatenate(pack.index()[0].match(keys, len(keys[0]))[:-1]))


def _named(pack: Pack, table: pa.Table, keys: Keys, where: str) -> np.ndarray:
    rows = pack.index()[0].match(keys, len(keys[0]))[-1]
    if (unknown := np.flatnonzero(rows < 0)).size:
        raise UnknownGroupError(
            f"{len(unknown):,} of the keys are not groups of {where}, such as "
            f"{keyed.describe(pack.spec.keys, keys, unknown[0])}. Give only keys that its groups table lists."
        )
    return _marked(table, rows)


# One way to call the models of two packs


def _common_spec(pack: Pack, other: Pack) -> Spec:
    first, second = pack.spec, replace(other.spec, targets=other.spec.targets or pack.spec.targets)
    if found := compatibility.mismatch(first, second):
        raise InputError(
            f"The packs differ in {found.what}: this one has {found.old}, and the other has {found.new}. "
            "Make them the same, or keep them as separate packs."
        )
    common = replace(
        first,
        targets=second.targets,
        order_by=first.order_by or second.order_by,
        optional_order=[] if second.order_by else first.optional_order or second.optional_order,
        select=first.select or second.select,
        pool=first.pool or second.pool,
    )
    # Compiled models take integers or doubles, so the pack whose models mind decides a column's type.
    choices = [list(map(_known, a.features, b.features)) for a, b in ((first, second), (second, first))]
    choices.sort(key=lambda features: sum(column.is_whole for column in features))
    functions, classifies, reasons = compatibility.functions_of(pack), bool(first.classes), []
    for spec in (replace(common, features=features) for features in choices):
        found_now = [
            reason
            for each in (other, pack)
            for reason in compatibility.differences(each, spec, functions, [classifies])
        ]
        if not found_now:
            return (Traits.of(first) | Traits.of(second)).complete(spec)
        reasons += found_now
    raise InputError(
        f"The packs call their models differently, so a merge would change predictions: {reasons[0]}. "
        "Train both in the same way, or keep them as separate packs."
    )


def _known(column: Column, other: Column) -> Column:
    """Models that were packed without data leave a column's type open, and format 1 its categories."""
    is_open = column.type == "any" or (
        column.type == other.type and other.categories and not column.categories
    )
    return other if is_open else column


# The new pack


def _assemble(parts: list[tuple[Pack, pa.Table]], spec: Spec, note: str) -> Pack:
    """A pack of some records of each pack, and of the entries that they use."""
    # Lay the stored packs end to end, each once, so that an entry that comes by two ways is still one entry.
    stored = {share.pack.identity: share.pack for pack, _ in parts for share in shares_of(pack)}
    ends = np.cumsum([pack.block_starts[-1] for pack in stored.values()])
    starts = dict(zip(stored, [0, *ends], strict=False))
    tables = []
    for pack, records in parts:
        places = [starts[share.pack.identity] + np.flatnonzero(share.is_used) for share in shares_of(pack)]
        tables.append(_renumbered(records, np.concatenate(places)))
    table, is_used = groups_table.join(tables), np.zeros(ends[-1], bool)
    is_used[carrying.used_entries(table)] = True
    table = groups_table.in_order(_renumbered(table, np.cumsum(is_used) - 1), spec.keys)
    table = table.drop_columns(
        [
            name
            for name in table.column_names
            if name.startswith((groups_table.METRIC, *groups_table.OPTIONAL))
            and table[name].null_count == len(table)
        ]
    )
    shares = [
        Share(pack, mask) for pack, mask in zip(stored.values(), np.split(is_used, ends[:-1]), strict=True)
    ]
    facts = dict(parts[0][0].manifest.facts)
    facts["edits"] = "; ".join(filter(None, [facts.get("edits"), note]))[-1000:]
    if len(parts) > 1:
        facts.pop("coverage", None)  # which says nothing of the other pack's intervals
    return _pack(table, [share for share in shares if share.is_used.any()], spec, facts)


def _renumbered(records: pa.Table, numbers: np.ndarray) -> pa.Table:
    entry = np.append(numbers, -1)[records["entry"].to_numpy()]
    return carrying.with_parents(groups_table.replace(records, entry=entry), numbers.take)


def _pack(table: pa.Table, shares: list[Share], spec: Spec, facts: dict[str, str]) -> Pack:
    manifests, data = [share.pack.manifest for share in shares], groups_table.to_parquet(table)
    _require_one_environment(manifests)
    code = {file.name: file for manifest in manifests for file in manifest.files[1:]}
    pins = sorted((pin for manifest in manifests for pin in manifest.libraries.items()), key=_release)
    counts = groups_table.counts(table, len(spec.keys))
    counts["unpacked_bytes"] = sum(
        int(share.pack.manifest.counts["unpacked_bytes"] * share.is_used.mean()) for share in shares
    )
    manifest = Manifest(
        spec=spec,
        files=[File.of(GROUPS, data), *code.values()],
        shards=[shard for manifest in manifests for shard in manifest.shards],
        pages=groups_table.page_starts(table, len(spec.keys)),
        counts=counts,
        libraries=dict(pins),  # the later release, which is the likelier to read the other's pickles
        python=next((manifest.python for manifest in manifests if manifest.python), None),
        facts=facts,
    )
    store = TableInMemory(data, " and ".join(str(share.pack.store) for share in shares))
    draft = EditedPack(store, manifest, uuid.uuid4().hex, shares)
    unrecorded = np.setdiff1d(np.arange(draft.block_starts[-1]), table["entry"].to_numpy())
    counts["entries"] += len(unrecorded)
    counts["compiled"] += _compiled_among(draft, unrecorded)
    return EditedPack(store, replace(manifest, spec=_with_used_classes(draft)), draft.identity, shares)


def _release(pin: tuple[str, str]) -> list[int]:
    return list(map(int, re.findall(r"\d+", pin[1])))


def _require_one_environment(manifests: list[Manifest]) -> None:
    if len(pythons := sorted({manifest.python for manifest in manifests if manifest.python})) > 1:
        raise InputError(
            f"The packs hold code for Python {' and '.join(pythons)}, and no process can run both. "
            "Train one of them again."
        )
    if len({file.digests for manifest in manifests if (file := manifest.file(USER_CODE))}) > 1:
        raise InputError(
            f"The packs have different code_paths in {USER_CODE}, and a pack has room for one. "
            "Train one of them again."
        )


def _compiled_among(pack: Pack, entries: np.ndarray) -> int:
    """For parents that have no record to say so."""
    blocks, count = pack.block_of(entries), 0
    for block in np.unique(blocks).tolist():
        code = pack.read_block(block, ["code"])["code"].take(
            entries[blocks == block] - pack.block_starts[block]
        )
        count += int(np.count_nonzero(pc.list_value_length(code).to_numpy()))
    return count


def _with_used_classes(pack: Pack) -> Spec:
    """The spec without the labels that none of the pack's models has. The first block usually has them all."""
    unseen = set(pack.spec.classes)
    for block in range(len(pack.block_starts) - 1):
        if not unseen:
            break
        for labels in pack.read_block(block, ["classes"])["classes"].unique().to_pylist():
            unseen.difference_update(json.loads(labels))
    return replace(pack.spec, classes=[label for label in pack.spec.classes if label not in unseen])
