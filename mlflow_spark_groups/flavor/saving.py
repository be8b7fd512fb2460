"""Making a pack an MLflow model, in a folder or in a tracking server, all or nothing."""

from __future__ import annotations

import inspect
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlflow
from mlflow.models import Model, ModelSignature
from mlflow.models.model import ModelInfo

from mlflow_spark_groups import bootstrap, report
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.errors import GroupsError, InputError
from mlflow_spark_groups.flavor.mlmodel import FLAVOR_NAME, MLMODEL
from mlflow_spark_groups.flavor.requirements import pins
from mlflow_spark_groups.flavor.signature import signature_of
from mlflow_spark_groups.internals import mlflow as private
from mlflow_spark_groups.pack import builder
from mlflow_spark_groups.pack.code import archives
from mlflow_spark_groups.pack.manifest import FORMAT
from mlflow_spark_groups.storage.store import Store

LOADER = "mlflow_spark_groups_loader"
Build = Callable[[Store], builder.Draft]  # writes a pack's shards into the store


@dataclass(frozen=True)
class SaveOptions:
    """MLflow's usual arguments of ``save_model``."""

    conda_env: Any = None
    code_paths: Any = None
    signature: Any = None
    input_example: Any = None
    pip_requirements: Any = None
    extra_pip_requirements: Any = None
    metadata: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        given = [
            name
            for name in ("conda_env", "pip_requirements", "extra_pip_requirements")
            if getattr(self, name)
        ]
        if len(given) > 1:
            raise InputError(f"Both {given[0]} and {given[1]} were given. Pass one of them.")
        if isinstance(self.code_paths, str | os.PathLike):
            raise InputError(f"code_paths is {self.code_paths!r}. Pass a list: [{self.code_paths!r}].")


def split_arguments(arguments: dict[str, Any], logging: bool) -> tuple[SaveOptions, dict[str, Any]]:
    """The arguments for saving, and those for ``Model.log``. A misspelt one stops the job before it starts."""
    saving = {field.name for field in fields(SaveOptions)}
    known = (
        set(inspect.signature(Model.log).parameters) - {"flavor", "kwargs", "artifact_path"}
        if logging
        else set()
    )
    if unknown := sorted(arguments.keys() - saving - known):
        raise InputError(
            f"There is no argument {unknown[0]!r}. MLflow's are: {', '.join(sorted(saving | known))}."
        )
    options = SaveOptions(**{name: value for name, value in arguments.items() if name in saving})
    return options, {name: value for name, value in arguments.items() if name not in saving}


def _write(store: Store, draft: builder.Draft, model: Model, options: SaveOptions) -> None:
    """Store the pack and its companions, and fill in ``model``."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "code").mkdir()
        shutil.copyfile(bootstrap.__file__, folder / "code" / f"{LOADER}.py")
        (folder / bootstrap.PACKAGE_ARCHIVE).write_bytes(archives.package_archive())
        for name, data in report.render(draft.groups, names(draft.spec.keys), draft.facts).items():
            (folder / name).write_bytes(data)
        environment = (options.conda_env, options.pip_requirements, options.extra_pip_requirements)
        private.write_environment(folder, pins(draft.libraries), *environment)
        store.put_folder(folder)
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    manifest, checksum = builder.commit(store, draft)
    model.signature = (
        options.signature if isinstance(options.signature, ModelSignature) else signature_of(draft.spec)
    )
    model.metadata = options.metadata
    model.model_size_bytes = size + sum(file.size for file in (*manifest.files, *manifest.shards))
    model.add_flavor(FLAVOR_NAME, format=FORMAT, manifest_checksum=checksum, group_by=names(draft.spec.keys))
    mlflow.pyfunc.add_to_model(
        model, LOADER, code="code", conda_env=private.CONDA_FILE, python_env=private.PYTHON_ENV_FILE
    )


def _finish(folder: Path, model: Model, options: SaveOptions) -> None:
    folder.mkdir(exist_ok=True)
    if options.input_example is not None:
        private.save_example(model, options.input_example, folder)
    model.save(str(folder / MLMODEL))


def save(build: Build, path: str | os.PathLike[str], options: SaveOptions, model: Model | None) -> None:
    target = Path(path).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{path} exists and is not an empty folder. Remove it, or choose another path.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")  # beside it, so that the move is a rename
    try:
        store, model = Store(draft), model or Model()
        _write(store, build(store), model, options)
        _finish(draft, model, options)
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def log(build: Build, options: SaveOptions, arguments: dict[str, Any]) -> ModelInfo:
    """Build the pack straight into a new logged model's location. Registering is left to `register`."""
    started: list[tuple[str, Store]] = []

    def save_model(path: str, mlflow_model: Model, **_: Any) -> None:
        store = Store(private.literal(mlflow_model.artifact_path))
        if store.list():
            raise InputError(
                f"The logged model {mlflow_model.model_id} already has files. Leave out model_id."
            )
        started.append((mlflow_model.model_id, store))
        _write(store, build(store), mlflow_model, options)
        _finish(Path(path), mlflow_model, options)

    flavor = SimpleNamespace(__name__=bootstrap.PACKAGE, save_model=save_model)
    arguments = {name: value for name, value in arguments.items() if name != "registered_model_name"}
    try:
        # MLflow would try the input example on its local folder, which has no shards.
        return Model.log(artifact_path=None, flavor=flavor, validate_serving_input=False, **arguments)
    except BaseException as error:
        for model_id, store in started:
            with suppress(GroupsError):
                store.delete_folder()
            if not isinstance(error, Exception):  # after Ctrl-C, MLflow would leave the model pending
                mlflow.finalize_logged_model(model_id, "FAILED")
        raise


def register(info: ModelInfo, arguments: dict[str, Any]) -> ModelInfo:
    """Register from the URI: ``Model.log`` would hand some registries its local folder, which has no shards."""
    if name := arguments.get("registered_model_name"):
        passed = {key: arguments[key] for key in ("await_registration_for", "tags") if key in arguments}
        info.registered_model_version = mlflow.register_model(info.model_uri, name, **passed).version
    return info
