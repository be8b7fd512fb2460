"""`log_model` and `save_model`: packs from models that are already fitted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Never

import pandas as pd
import pyarrow as pa
from mlflow.models import Model, ModelSignature
from mlflow.models.model import ModelInfo

from mlflow_spark_groups import masking
from mlflow_spark_groups.api.argument_types import (
    Hook,
    Location,
    OnUnknown,
    Precision,
    Predict,
    Requirements,
    Shapes,
)
from mlflow_spark_groups.api.model import GroupedModel, pack_of
from mlflow_spark_groups.api.model_stream import pack_models
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.columns.names import Names, as_names
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.flavor import saving
from mlflow_spark_groups.frameworks.entries import must_compile
from mlflow_spark_groups.pack import carrying
from mlflow_spark_groups.pack.builder import PackBuilder
from mlflow_spark_groups.pack.code import archives
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring.calling import Calling
from mlflow_spark_groups.scoring.results import outputs_of
from mlflow_spark_groups.storage.store import Store


def log_model(
    models: object,
    *,
    group_by: Names = None,
    features: Names = None,
    order_by: Names = None,
    method: str | None = None,
    predict: Predict | None = None,
    whole_groups: bool | None = None,
    on_unknown: OnUnknown | None = None,
    scoring_only: bool = False,
    batch_size: int | None = None,
    input_shapes: Shapes | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    preprocess: Hook | None = None,
    postprocess: Hook | None = None,
    code_paths: Sequence[Location] | None = None,
    pip_requirements: Requirements | None = None,
    extra_pip_requirements: Requirements | None = None,
    conda_env: dict[str, Any] | str | None = None,
    input_example: pd.DataFrame | None = None,
    signature: ModelSignature | None = None,
    metadata: dict[str, Any] | None = None,
    name: str = "model",
    registered_model_name: str | None = None,
    tags: dict[str, Any] | None = None,
    params: dict[str, Any] | None = None,
    **mlflow_options: Any,
) -> ModelInfo:
    """Log fitted models as one MLflow model.

    Parameters
    ----------
    models : mapping, iterable of (key, model) pairs, GroupedModel, or one model
        A key is a value, or a tuple for several key columns. Pairs are packed as they come.
    group_by : str or list of str, optional
        The names of the key columns. Leave it out for one model.
    features : list of str, optional
        The input columns. By default those that the first model, or else ``input_example``, names.
    order_by : str or list of str, optional
        The order in which a model gets its group's rows.
    method : str, optional
        The models' method that pyfunc, ``spark_udf`` and ``transform`` call, such as ``"predict_proba"``.
    predict : function, optional
        From a model and one group's rows to predictions, in place of a method.
    whole_groups : bool, optional
        Whether a row's prediction depends on the others, in which case ``spark_udf`` is refused. That is
        assumed here with ``order_by``, and otherwise found by trying the models.
    on_unknown : {"error", "null"}, optional
        What scoring does, by default, with a key that no model answers. Raising is the default.
    scoring_only : bool
        Store only compiled arrays and no pickle. ``model[key]`` then raises.
    batch_size, input_shapes, device, precision, preprocess, postprocess : optional
        For PyTorch networks: see docs/pytorch.md.
    code_paths, pip_requirements, extra_pip_requirements, conda_env, input_example, signature, metadata : optional
        As for MLflow's own flavors. An ``input_example`` also gives the columns their types.
    name, registered_model_name, tags, params : optional
        Of the logged model, as for MLflow's own flavors.
    **mlflow_options
        Any other argument of ``mlflow.models.Model.log``, such as ``step`` or ``await_registration_for``.

    Returns
    -------
    mlflow.models.model.ModelInfo
    """
    calling = _calling(arguments := dict(locals()))
    with saving.pending_model(arguments, masking.mask(params or {})) as (model, store):
        info = saving.log(model, *_build(store, calling, arguments), arguments)
    return saving.register(info, arguments)


def save_model(
    models: object,
    path: Location,
    *,
    group_by: Names = None,
    features: Names = None,
    order_by: Names = None,
    method: str | None = None,
    predict: Predict | None = None,
    whole_groups: bool | None = None,
    on_unknown: OnUnknown | None = None,
    scoring_only: bool = False,
    batch_size: int | None = None,
    input_shapes: Shapes | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    preprocess: Hook | None = None,
    postprocess: Hook | None = None,
    code_paths: Sequence[Location] | None = None,
    pip_requirements: Requirements | None = None,
    extra_pip_requirements: Requirements | None = None,
    conda_env: dict[str, Any] | str | None = None,
    input_example: pd.DataFrame | None = None,
    signature: ModelSignature | None = None,
    metadata: dict[str, Any] | None = None,
    mlflow_model: Model | None = None,
    **mlflow_options: Never,
) -> None:
    """Save fitted models as one MLflow model, in a new or empty folder. See :func:`log_model`."""
    calling = _calling(arguments := dict(locals()))
    with saving.new_folder(path) as draft:
        saving.save_model(
            draft, mlflow_model or Model(), *_build(Store(draft), calling, arguments), arguments
        )


def _calling(arguments: dict[str, Any]) -> Calling:
    saving.check_arguments(arguments)
    # An order matters only to rows that are seen together.
    stated = arguments["whole_groups"]
    return Calling.of(arguments | {"whole_groups": arguments["order_by"] if stated is None else stated})


def _build(store: Store, calling: Calling, arguments: dict[str, Any]) -> tuple[Pack, pa.Table]:
    code_paths = arguments["code_paths"]
    with archives.named(archives.archive(code_paths) if code_paths else None):
        if isinstance(arguments["models"], GroupedModel):
            return _copy(pack_of(arguments["models"]), store, calling, arguments)
        return pack_models(store, calling, arguments)


def _copy(pack: Pack, store: Store, calling: Calling, arguments: dict[str, Any]) -> tuple[Pack, pa.Table]:
    old, counts = pack.spec, pack.manifest.counts
    for argument, columns in (("group_by", old.keys), ("features", old.features)):
        if (given := arguments[argument]) is not None and as_names(argument, given) != names(columns):
            raise InputError(f"{argument} is {given!r}, but the pack has {names(columns)}. Leave it out.")
    if calling.functions or arguments["order_by"]:
        raise InputError(
            "A loaded pack keeps its functions. To change them, pass model.items() and group_by."
        )
    outputs_of(old, calling.method or old.method)
    if calling.scoring_only and counts["compiled"] < counts["entries"]:
        reasons = pack.groups(["not_compiled"])["not_compiled"].drop_null()
        raise must_compile(reasons[0].as_py() if len(reasons) else "a parent in a blend did not compile")
    spec = replace(
        old,
        method=calling.method or old.method,
        outputs=old.methods.get(calling.method, old.outputs),
        on_unknown=arguments["on_unknown"] or old.on_unknown,
        whole_groups=calling.whole_groups or old.whole_groups,
        scoring_only=calling.scoring_only or old.scoring_only,
        settings=old.settings | calling.settings,
    )
    builder = PackBuilder(store.put, spec.scoring_only).close()
    carrying.carry(
        builder, pack.groups(), lambda work: [carrying.copy(pack, work, store.put, spec.scoring_only)]
    )
    return builder.commit(store, spec, None, pack.manifest.facts, pack)
