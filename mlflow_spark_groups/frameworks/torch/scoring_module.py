"""A module made ready for scoring: its own copy, in eval mode, on the right device."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from mlflow_spark_groups.errors import InputError
from mlflow_spark_groups.frameworks.torch import fast_layers, tensors
from mlflow_spark_groups.frameworks.torch.precision import without_tf32
from mlflow_spark_groups.internals.pandas import columns_of
from mlflow_spark_groups.internals.workers import task_context

# Without a batch size, a batch has about this many input values, within these row counts.
BATCH_VALUES, FEWEST_ROWS, MOST_ROWS = 1 << 17, 16, 8192
GPU_FACTOR = 8


def choose_device(setting: str) -> torch.device:
    if setting != "auto":
        return torch.device(setting)
    if (task := task_context()) is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    assigned = task.resources().get("gpu")
    if not (assigned and assigned.addresses and torch.cuda.is_available()):
        return torch.device("cpu")  # a GPU that Spark did not assign belongs to other tasks
    address = assigned.addresses[0]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return torch.device("cuda", visible.index(address) if address in visible else int(address))


def _first_rows(result: Any, rows: int) -> Any:
    if isinstance(result, dict):
        return {name: _first_rows(part, rows) for name, part in result.items()}
    if len(result := np.atleast_1d(result)) != rows:
        raise ValueError(
            f"it gave an array of shape {result.shape} for {rows} rows; give one prediction a row"
        )
    return result[:1]


class Network:
    tunes_layers = True

    def __init__(self, module: nn.Module, settings: Mapping[str, Any]) -> None:
        # deepcopy refuses tensors that were computed, such as those that weight_norm leaves on a layer.
        computed = (
            v
            for layer in module.modules()
            for v in vars(layer).values()
            if torch.is_tensor(v) and not v.is_leaf
        )
        self._module = copy.deepcopy(
            module, {id(tensor): tensor.detach().clone() for tensor in computed}
        ).eval()
        self._settings, self._shapes = settings, settings.get("input_shapes", {})
        weights = (tensor.dtype for tensor in self._module.state_dict().values() if torch.is_tensor(tensor))
        self._float = next((dtype for dtype in weights if dtype.is_floating_point), torch.float32)
        self._takes_ids = tensors.takes_ids(self._module)
        self._precision = getattr(torch, settings.get("precision", "float32"))
        self._device: torch.device | None = None
        self._parameters: dict[str, list[str] | None] = {}

    def predict(self, rows: Mapping[str, Any], method: str) -> Any:
        try:
            return self._predict(rows, method, self._shapes)
        except (InputError, RuntimeError):
            # Find shapes that the network accepts. Checking the rows against them gives a clearer error.
            for guess in tensors.guesses(self._module, list(rows), self._shapes):
                with suppress(Exception):
                    self._predict(columns_of(guess), method, self._shapes)
                    shapes = {name: np.shape(guess[name][0]) for name in guess if np.ndim(guess[name][0])}
                    break
            else:
                raise
            tensors.read_columns(rows, shapes | self._shapes, allow_text=True)
            raise

    def _predict(self, rows: Mapping[str, Any], method: str, shapes: tensors.Shapes) -> Any:
        arrays = tensors.read_columns(rows, shapes, allow_text="preprocess" in self._settings)
        device = self._fit_to_task()
        size = self._batch_size(arrays, device)
        with self._modes(device):
            starts = range(0, len(next(iter(arrays.values()))), size)
            results = [
                self._batch({name: array[at : at + size] for name, array in arrays.items()}, method)
                for at in starts
            ]
        return self._joined(results)

    def _batch_size(self, arrays: dict[str, np.ndarray], device: torch.device) -> int:
        row_values = sum(array[0].size if array.ndim > 1 else 1 for array in arrays.values())
        size = min(max(BATCH_VALUES // max(row_values, 1), FEWEST_ROWS), MOST_ROWS)
        return self._settings.get("batch_size", size * (GPU_FACTOR if device.type == "cuda" else 1))

    @contextmanager
    def _modes(self, device: torch.device) -> Iterator[None]:
        precision: Any = nullcontext()
        if self._precision != torch.float32:
            precision = torch.autocast(device.type, self._precision)
        elif device.type == "cuda":
            precision = without_tf32()
        with torch.inference_mode(), precision:
            yield

    def _joined(self, batches: list[Any]) -> Any:
        """Each row is flattened, as batches of one row may lack axes that the others have."""
        if isinstance(batches[0], dict):
            return {name: self._joined([batch[name] for batch in batches]) for name in batches[0]}
        return np.concatenate([batch.reshape(len(batch), -1) for batch in batches])

    def _fit_to_task(self) -> torch.device:
        """Set the threads and the device anew: a reused worker may be given other cores or another GPU."""
        if (task := task_context()) and task.cpus() != torch.get_num_threads():
            torch.set_num_threads(max(1, int(task.cpus())))
        device = choose_device(self._settings.get("device", "auto"))
        if device != self._device:
            for layer in self._module.to(device).modules():  # which moves only parameters and buffers
                vars(layer).update({k: v.to(device) for k, v in vars(layer).items() if torch.is_tensor(v)})
            if self.tunes_layers and device.type == "cpu" and self._precision == torch.float32:
                fast_layers.speed_up(self._module)
            self._device = device
        return device

    def _tensor(self, array: np.ndarray, keep_whole: bool) -> torch.Tensor:
        # A copy, since the network may change its input.
        tensor = torch.from_numpy(np.array(array, np.int64 if array.dtype.kind in "iu" else None))
        return tensor.to(self._device, None if keep_whole and array.dtype.kind != "f" else self._float)

    def _batch(self, arrays: dict[str, np.ndarray], method: str) -> Any:
        if len(next(iter(arrays.values()))) > 1:
            return self._call(arrays, method)
        # squeeze() removes the rows' axis from a batch of one, at the network's end or inside it.
        # Such a network gets the row twice.
        with suppress(IndexError, RuntimeError, ValueError):
            result = self._call(arrays, method)
            parts = result.values() if isinstance(result, dict) else [result]
            if all(part.shape[:1] in ((), (1,)) for part in parts):
                return _first_rows(result, 1)
        return _first_rows(self._call({name: a.repeat(2, axis=0) for name, a in arrays.items()}, method), 2)

    def _call(self, arrays: dict[str, np.ndarray], method: str) -> Any:
        call = self._module if method == "forward" else getattr(self._module, method)
        if preprocess := self._settings.get("preprocess"):
            given = preprocess(
                {
                    name: a.tolist() if a.dtype == object else self._tensor(a, True)
                    for name, a in arrays.items()
                }
            )
        else:
            given = self._arguments(arrays, method)
        if isinstance(given, Mapping):
            result = call(**{name: self._placed(part) for name, part in given.items()})
        else:
            result = call(*map(self._placed, given if isinstance(given, tuple) else (given,)))
        postprocess = self._settings.get("postprocess")
        return tensors.to_numpy(postprocess(result) if postprocess else result)

    def _placed(self, argument: Any) -> Any:
        return argument.to(self._device) if torch.is_tensor(argument) else argument

    def _arguments(self, arrays: dict[str, np.ndarray], method: str) -> Any:
        if method not in self._parameters:
            self._parameters[method] = tensors.parameters_for(getattr(self._module, method), list(arrays))
        if parameters := self._parameters[method]:
            pairs = zip(parameters, arrays.values(), strict=True)
            return {
                name: self._tensor(array, self._takes_ids or array.dtype == bool) for name, array in pairs
            }
        first, *others = arrays.values()
        lone_ids = (
            self._takes_ids and first.dtype.kind in "iu" and not isinstance(self._module, nn.Sequential)
        )
        if others or (first.ndim == 1 and not lone_ids):
            first = np.concatenate([array.reshape(len(array), -1) for array in arrays.values()], axis=1)
        return self._tensor(first, self._takes_ids)
