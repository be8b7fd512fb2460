"""`log_model` and `save_model`: packs from models that are already fitted."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mlflow.models import Model
from mlflow.models.model import ModelInfo

from mlflow_spark_groups.api import drafts
from mlflow_spark_groups.api.fitted_models import Collector
from mlflow_spark_groups.api.model import GroupedModel, pack_of
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.columns.names import Names, as_names
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.flavor import saving
from mlflow_spark_groups.frameworks.entries import must_compile
from mlflow_spark_groups.pack.builder import Draft, merge, store_shards
from mlflow_spark_groups.pack.carry import carry
from mlflow_spark_groups.pack.code import archives
from mlflow_spark_groups.pack.manifest import USER_CODE, Spec
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring.results import outputs_of
from mlflow_spark_groups.storage.store import Store


def log_model(
    models: Any, *, name: str = "model", group_by: Names = None, features: Names = None, **arguments: Any
) -> ModelInfo:
    """Log fitted models as one MLflow model.

    Parameters
    ----------
    models : mapping, iterable of (key, model) pairs, GroupedModel, or one model
        A key is a value, or a tuple for several key columns. Pairs are packed as they come.
    name : str
        The logged model's name.
    group_by : str or list of str
        The names of the key columns. Leave it out for one model.
    features : list of str, optional
        The input columns. By default those that the first model, or else ``input_example``, names.
    **arguments
        ``on_unknown``
            ``"error"`` or ``"null"``: what scoring does, by default, with a key that no model answers.
        ``method``
            The models' method that pyfunc, ``spark_udf`` and ``transform`` call, such as ``"predict_proba"``.
        ``predict``, ``order_by``, ``whole_groups``
            A function from a model and one group's rows to predictions; the order of those rows; and
            whether a row's prediction depends on the others, in which case ``spark_udf`` is refused.
        ``scoring_only``
            Store only compiled arrays and no pickle. ``model[key]`` then raises.
        ``batch_size``, ``input_shapes``, ``device``, ``precision``, ``preprocess``, ``postprocess``
            For PyTorch networks: see docs/pytorch.md.
        ``registered_model_name``, ``code_paths``, ``input_example``, ``pip_requirements``, ...
            As for MLflow's own flavors. An ``input_example`` also gives the columns their types.

    Returns
    -------
    mlflow.models.model.ModelInfo
    """
    build, options, logging = _prepare(models, group_by, features, arguments, logging=True)
    return saving.register(saving.log(build, options, logging | {"name": name}), logging)


def save_model(
    models: Any,
    path: str | os.PathLike[str],
    *,
    group_by: Names = None,
    features: Names = None,
    mlflow_model: Model | None = None,
    **arguments: Any,
) -> None:
    """Save fitted models as one MLflow model, in a new or empty folder. See :func:`log_model`."""
    build, options, _ = _prepare(models, group_by, features, arguments, logging=False)
    saving.save(build, path, options, mlflow_model)


def _prepare(
    models: Any, group_by: Names, features: Names, arguments: dict[str, Any], logging: bool
) -> tuple[saving.Build, saving.SaveOptions, dict[str, Any]]:
    on_unknown = arguments.pop("on_unknown", None)
    order_by = as_names("order_by", arguments.pop("order_by", None))
    arguments.setdefault("whole_groups", bool(order_by))  # order matters only to rows that are seen together
    calling, functions = drafts.take_calling(arguments, on_unknown)
    options, passed_on = saving.split_arguments(arguments, logging)
    if isinstance(models, GroupedModel):
        pack = pack_of(models)
        for argument, given, own in (
            ("group_by", group_by, pack.spec.keys),
            ("features", features, pack.spec.features),
        ):
            if given is not None and as_names(argument, given) != names(own):
                raise InputError(f"{argument} is {given!r}, but the pack has {names(own)}. Leave it out.")
        if functions or order_by:
            raise InputError(
                "A loaded pack keeps its functions. To change them, pass model.items() and group_by."
            )
        spec = _changed(pack, calling, on_unknown)
        return lambda store: _copy(pack, spec, options, store), options, passed_on

    keys = as_names("group_by", getattr(models, "group_by", None) if group_by is None else group_by)
    pairs, archive = (
        _pairs(models, keys),
        archives.archive(options.code_paths) if options.code_paths else None,
    )
    collector = Collector(calling, functions, keys, features, order_by, options.input_example)

    def build(store: Store) -> Draft:
        with archives.named(archive):
            whole = collector.store(pairs, store)
            return drafts.draft(collector.spec, whole, functions, archive, collector.facts)

    return build, options, passed_on


def _pairs(models: Any, keys: list[str]) -> Iterable[tuple[Any, Any]]:
    is_model = hasattr(models, "predict") or hasattr(models, "transform") or callable(models)
    if is_model or not isinstance(models, Iterable):
        if keys:
            raise InputError(f"group_by is {keys}, but this is one model. Pass a dict from key to model.")
        return [((), models)]
    if not keys and getattr(models, "group_by", None) != []:
        raise InputError("Several models need group_by: the names of the columns that their keys stand for.")
    return models.items() if isinstance(models, Mapping) else _checked(models)


def _checked(pairs: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"models holds a {type(pair).__name__}. Give (key, model) pairs, or a dict.")
        yield pair[0], pair[1]


def _changed(pack: Pack, calling: Spec, on_unknown: str | None) -> Spec:
    old = pack.spec
    outputs_of(old, calling.method or old.method)
    if calling.scoring_only and pack.manifest.counts["compiled"] < pack.manifest.counts["entries"]:
        raise must_compile(pack.groups(["not_compiled"])["not_compiled"].drop_null()[0].as_py())
    return replace(
        old,
        method=calling.method or old.method,
        on_unknown=on_unknown or old.on_unknown,
        whole_groups=calling.whole_groups or old.whole_groups,
        scoring_only=calling.scoring_only or old.scoring_only,
        settings=old.settings | calling.settings,
    )


def _copy(pack: Pack, spec: Spec, options: saving.SaveOptions, store: Store) -> Draft:
    whole = merge(store_shards(carry(pack, pack.groups(), spec.scoring_only), store))
    whole.classes, whole.outputs = set(spec.classes), spec.outputs
    made = drafts.draft(spec, whole, None, None, pack.manifest.facts, pack)
    # The models keep the code that they were made with, so code_paths can only supply what a pack lacks.
    if options.code_paths and not spec.scoring_only and not any(name.endswith(".zip") for name in made.files):
        made.files = {**made.files, USER_CODE: archives.archive(options.code_paths)}
    return made
