"""From a model URI to an open pack, reading only MLmodel and the manifest."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import yaml

from mlflow_spark_groups.errors import DamagedPackError, GroupsError, InputError, MissingFileError
from mlflow_spark_groups.pack.manifest import require_known_format
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.storage.store import Store

FLAVOR_NAME = "spark_groups"
MLMODEL = "MLmodel"
LARGEST_MLMODEL = 16 << 20  # bytes


def open_pack(uri: str | os.PathLike[str]) -> Pack:
    return Pack.open(*locate(uri))


def locate(uri: str | os.PathLike[str]) -> tuple[Store, str]:
    """The model's folder, and the checksum of its manifest."""
    if not isinstance(uri, str | os.PathLike):
        raise InputError(
            f"Expected a model URI or a path, but got {type(uri).__name__}. Pass info.model_uri."
        )
    store = Store(_resolve(os.fspath(uri)))
    try:
        if len(text := store.read(MLMODEL, 0, LARGEST_MLMODEL + 1)) > LARGEST_MLMODEL:
            raise DamagedPackError(f"{MLMODEL} of {store} is over {LARGEST_MLMODEL >> 20} MiB. Restore it.")
        flavors = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["flavors"]
        if FLAVOR_NAME not in flavors:
            raise InputError(
                f"The model at {store} has the flavors {list(flavors)}, and is no pack. Load it with its own."
            )
        require_known_format(flavors[FLAVOR_NAME]["format"], str(store))
        return store, flavors[FLAVOR_NAME]["manifest_checksum"]
    except MissingFileError as error:
        raise DamagedPackError(
            f"There is no {MLMODEL} at {store}. Check the URI; if it is right, the job that wrote it never finished."
        ) from error
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise DamagedPackError(f"{MLMODEL} of {store} is damaged ({error!r}). Restore it.") from error


def _resolve(uri: str) -> str:
    """Where the files are. An alias is resolved once, so that a job never mixes two versions."""
    if not uri.startswith(("models:/", "runs:/")):
        return uri
    import mlflow

    from mlflow_spark_groups.internals.mlflow import literal, model_location, registry_download, run_location

    try:
        if uri.startswith("runs:/"):
            return _resolve(literal(_logged_in_run(uri) or run_location(uri)))
        if not (download := registry_download(uri)):
            return _resolve(literal(model_location(uri)))
        copy = tempfile.mkdtemp(prefix="pack-")
        atexit.register(shutil.rmtree, copy, ignore_errors=True)
        return _logged_original(Path(download(MLMODEL, copy))) or download("", copy)
    except mlflow.MlflowException as error:
        raise InputError(
            f"{uri} was not found: {error.message}. Check the URI and the tracking URI."
        ) from error


def _logged_original(mlmodel: Path) -> str | None:
    """The location of the logged model that a registry copied, if it can be read and is still the same pack."""
    with suppress(GroupsError, yaml.YAMLError, KeyError, TypeError):
        registered = yaml.safe_load(mlmodel.read_bytes())
        store, checksum = locate(f"models:/{registered['model_id']}")
        # The manifest holds the checksums of all the other files.
        if checksum == registered["flavors"][FLAVOR_NAME]["manifest_checksum"]:
            return store.uri
    return None


def _logged_in_run(uri: str) -> str | None:
    """Asking the tracking server first avoids minutes of retries on a proxied run folder that is empty."""
    import mlflow

    run_id, _, name = uri.removeprefix("runs:").strip("/").partition("/")
    client = mlflow.MlflowClient()
    outputs = client.get_run(run_id).outputs
    models = [
        client.get_logged_model(output.model_id) for output in (outputs.model_outputs if outputs else ())
    ]
    ready = [model for model in models if model.name == name and model.status == "READY"]
    return max(ready, key=lambda model: model.creation_timestamp).artifact_location if ready else None
