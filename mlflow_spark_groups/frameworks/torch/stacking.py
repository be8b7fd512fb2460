"""Many small networks that differ only in their tensors, scored as one batch with ``vmap``."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mlflow_spark_groups.frameworks.torch import serialization, tensors
from mlflow_spark_groups.frameworks.torch.scoring_module import Network

Weights = tuple[np.ndarray, ...]  # a network's tensors end to end, in one array per dtype


def describe(found: Sequence[Tensor]) -> str:
    return repr([(tensor.shape, tensor.dtype) for tensor in found])


def weights_of(found: Sequence[Tensor]) -> Weights:
    return tuple(
        np.concatenate([tensor.numpy().ravel() for tensor in found if tensor.dtype == dtype])
        for dtype in dict.fromkeys(tensor.dtype for tensor in found)
    )


class _NoEmbeddings(TorchFunctionMode):
    """``vmap`` joins the networks' tables, so an id past the end of one would read the next group's."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if "embedding" in getattr(func, "__name__", ""):
            raise NotImplementedError("embeddings are looked up network by network")
        return func(*args, **kwargs or {})


class _Caller(nn.Module):
    """``functional_call`` can call only ``forward``."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, method: str, given: Any) -> Any:
        call = self.network if method == "forward" else getattr(self.network, method)
        return call(**given) if isinstance(given, dict) else call(given)


class Stack(Network):
    """The structure that the networks share. Raises for one that cannot be called with another's tensors."""

    tunes_layers = False

    def __init__(self, data: bytes, settings: Mapping[str, Any]) -> None:
        # With NaN in place of its own weights, any use of them that is not replaced shows in the answers.
        found = serialization.tensors_of(data)
        blanks = [
            torch.full(t.shape, torch.nan if t.is_floating_point() else 0, dtype=t.dtype) for t in found
        ]
        module = serialization.load(data, blanks)
        named = chain(module.named_parameters("network"), module.named_buffers("network"))
        names = {tensor.data_ptr(): name for name, tensor in named}
        if len(names) != len(blanks) or tensors.takes_ids(module):
            raise NotImplementedError("it has an embedding, or a tensor that is no parameter or buffer")
        self._parts = [
            {names[blank.data_ptr()]: blank.shape for blank in blanks if blank.dtype == dtype}
            for dtype in dict.fromkeys(blank.dtype for blank in blanks)
        ]
        super().__init__(module, settings)
        self._lock = threading.Lock()  # `functional_call` changes the module while it runs

    def predict_each(self, members: Sequence[Weights], rows: Mapping[str, Any], method: str) -> Any:
        """What ``predict`` gives, where the rows are as many for each member, one member after the other."""
        arrays = tensors.read_columns(rows, self._shapes, allow_text=False)
        count = len(next(iter(arrays.values()))) // len(members)
        with self._lock, warnings.catch_warnings(action="error"):  # vmap warns where it is slow
            device = self._fit_to_task()
            together = self._batch_size(arrays, device) // count
            if together < 2:
                raise NotImplementedError("the batch size has no room for two networks")
            with self._modes(device):
                results = [
                    self._call_each(
                        members[first : first + together],
                        {name: a[first * count : (first + together) * count] for name, a in arrays.items()},
                        method,
                    )
                    for first in range(0, len(members), together)
                ]
        return self._joined(results)

    def _call_each(self, members: Sequence[Weights], arrays: dict[str, np.ndarray], method: str) -> Any:
        state, size = dict[str, Tensor](), len(members)
        for shapes, flats in zip(self._parts, zip(*members, strict=True), strict=True):
            matrix = torch.from_numpy(np.concatenate(flats)).to(self._device).view(size, -1)
            parts = matrix.split([shape.numel() for shape in shapes.values()], dim=1)
            state |= {
                name: part.reshape(size, *shapes[name]) for name, part in zip(shapes, parts, strict=True)
            }
        count, caller = len(next(iter(arrays.values()))) // size, _Caller(self._module)

        def call(own: dict[str, Tensor], given: Any) -> Any:
            with _NoEmbeddings():
                return torch.func.functional_call(caller, own, (method, given))

        def by_row(answer: np.ndarray) -> np.ndarray:
            if (answer.shape[1:2] or (1,)) != (count,):
                raise ValueError("it does not give one prediction a row")
            if not np.isfinite(answer).all():
                raise ValueError("it may have used weights that were not replaced")
            return answer.reshape(size * count, -1)

        given = _each(lambda tensor: tensor.unflatten(0, (size, count)), self._arguments(arrays, method))
        return _each(by_row, tensors.to_numpy(torch.vmap(call)(state, given)))


def _each(function: Callable[[Any], Any], parts: Any) -> Any:
    return (
        {name: function(part) for name, part in parts.items()} if isinstance(parts, dict) else function(parts)
    )
