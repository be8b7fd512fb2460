"""Making a pack an MLflow model, in a folder or in a tracking server, all or nothing."""

from __future__ import annotations

import difflib
import inspect
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import mlflow
import pyarrow as pa
from mlflow.entities import LoggedModel
from mlflow.models import Model, ModelSignature
from mlflow.models.model import ModelInfo

from mlflow_spark_groups import bootstrap, report
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.flavor.link import show_link
from mlflow_spark_groups.flavor.mlmodel import FLAVOR_NAME, MLMODEL
from mlflow_spark_groups.flavor.requirements import pins
from mlflow_spark_groups.flavor.signature import signature_of
from mlflow_spark_groups.internals import mlflow as private
from mlflow_spark_groups.pack.code import archives
from mlflow_spark_groups.pack.code.pickling import forbidding_switch
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.scoring.forecasts import forecaster
from mlflow_spark_groups.storage.store import Store

LOADER = "mlflow_spark_groups_loader"
Arguments = Mapping[str, Any]  # all those of a public call, by name
_ENVIRONMENT = ("conda_env", "pip_requirements", "extra_pip_requirements")


def check_arguments(arguments: Arguments) -> None:
    """A misspelt or contradictory argument stops the job before it starts."""
    passed_on = set(inspect.signature(Model.log).parameters) - {"flavor", "kwargs", "artifact_path"}
    known = {*arguments, *(passed_on if "tags" in arguments else ())} - {"mlflow_options"}
    for name in arguments["mlflow_options"].keys() - known:
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f"Did you mean {close[0]!r}?" if close else f"The arguments are {', '.join(sorted(known))}."
        raise InputError(f"There is no argument {name!r}. {remedy}")
    if len(given := [name for name in _ENVIRONMENT if arguments[name]]) > 1:
        raise InputError(f"Both {given[0]} and {given[1]} were given. Pass one of them.")
    if isinstance(paths := arguments["code_paths"], str | os.PathLike):
        raise InputError(f"code_paths is {paths!r}. Pass a list: [{paths!r}].")


def save_model(
    path: str | Path, mlflow_model: Model, pack: Pack, groups: pa.Table, arguments: Arguments, **_: object
) -> None:
    """Store a committed pack's companion files, and write its MLmodel to ``path``. ``Model.log`` calls this too."""
    manifest, group_by = pack.manifest, names(pack.spec.keys)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "code").mkdir()
        (folder / "code" / f"{LOADER}.py").write_text(inspect.getsource(bootstrap), encoding="utf-8")
        (folder / bootstrap.PACKAGE_ARCHIVE).write_bytes(archives.package_archive())
        # Only `train` draws series, since copying or editing a pack unpickles nothing.
        draws = pack.spec.freq and "estimator" in arguments and not forbidding_switch()
        load = partial(forecaster, pack) if draws else None
        pages = report.render(groups, group_by, manifest.facts, pack.spec.select, pack.spec.interval, load)
        for name, data in pages.items():
            (folder / name).write_bytes(data)
        private.write_environment(
            folder, pins(manifest.libraries), *(arguments[name] for name in _ENVIRONMENT)
        )
        pack.store.put_folder(folder)
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    signature = arguments["signature"]
    mlflow_model.signature = signature if isinstance(signature, ModelSignature) else signature_of(pack.spec)
    mlflow_model.metadata = arguments["metadata"]
    mlflow_model.model_size_bytes = size + sum(file.size for file in manifest.all_files)
    mlflow_model.add_flavor(
        FLAVOR_NAME, format=manifest.format, manifest_checksum=pack.identity, group_by=group_by
    )
    mlflow.pyfunc.add_to_model(
        mlflow_model, LOADER, code="code", conda_env=private.CONDA_FILE, python_env=private.PYTHON_ENV_FILE
    )
    Path(path).mkdir(exist_ok=True)
    if arguments["input_example"] is not None:
        private.save_example(mlflow_model, arguments["input_example"], Path(path))
    mlflow_model.save(str(Path(path, MLMODEL)))


@contextmanager
def new_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft of the folder, which takes its place if the block ends well."""
    target = Path(path).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{path} exists and is not an empty folder. Remove it, or choose another path.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")  # beside it, so that the move is a rename
    try:
        yield draft
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def pending_model(arguments: Arguments, params: Mapping[str, object]) -> Iterator[tuple[LoggedModel, Store]]:
    """A logged model with no files yet, and its location. If the block fails, so does the model."""
    options, active = arguments["mlflow_options"], mlflow.active_run()
    if model_id := options.get("model_id"):
        model = mlflow.get_logged_model(model_id)
    else:
        run_id = options.get("run_id") or (active.info.run_id if active else None)
        params = {
            **params,
            **(mlflow.get_run(run_id).data.params if run_id else {}),
        }  # as MLflow's own flavors do
        tags, params = (
            {name: str(value) for name, value in given.items()} for given in (arguments["tags"] or {}, params)
        )
        model = mlflow.initialize_logged_model(
            arguments["name"], run_id, tags, params, options.get("model_type")
        )
    store = Store(private.literal(model.artifact_location))
    if model_id and store.list():
        raise InputError(f"The logged model {model_id} already has files. Leave out model_id.")
    try:
        yield model, store
    except BaseException:
        store.discard()
        mlflow.finalize_logged_model(model.model_id, "FAILED")
        raise


def log(model: LoggedModel, pack: Pack, groups: pa.Table, arguments: Arguments) -> ModelInfo:
    """Upload MLmodel, which makes the pending model ready."""
    options = arguments["mlflow_options"] | {"model_id": model.model_id, "name": arguments["name"]}
    options |= {"pack": pack, "groups": groups, "arguments": arguments}
    # MLflow would try the input example on its local folder, which has no shards.
    info = Model.log(None, sys.modules[__name__], validate_serving_input=False, **options)
    show_link(model)
    return info


def register(info: ModelInfo, arguments: Arguments) -> ModelInfo:
    """Register from the URI: ``Model.log`` would hand some registries its local folder, which has no shards."""
    if name := arguments["registered_model_name"]:
        wait = {
            key: value
            for key, value in arguments["mlflow_options"].items()
            if key == "await_registration_for"
        }
        version = mlflow.register_model(info.model_uri, name, tags=arguments["tags"], **wait)
        info.registered_model_version = version.version
    return info
