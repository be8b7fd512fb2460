"""The fastest way to run large linear layers and convolutions on this processor, found on the first batch."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Layer = Callable[[Tensor], Tensor]
Backend = Callable[..., Layer]
SMALLEST_LAYER = 1 << 17  # weights; in a smaller one there is nothing to win
FEWEST_ROWS, TRIAL_ROWS, TRIAL_IMAGES = 64, 256, 16
TOLERANCE = 3e-6  # of the layer's largest output: rounding, and well inside the promised 1e-5


def _eager(weight: Tensor, bias: Tensor) -> Layer:
    return lambda x: nn.functional.linear(x, weight, bias)


def _transposed(weight: Tensor, bias: Tensor) -> Layer:
    columns = weight.t().contiguous()
    return lambda x: torch.addmm(bias, x, columns)


def _onednn(weight: Tensor, bias: Tensor) -> Layer:
    weight, bias = weight.to_mkldnn(), bias.to_mkldnn()
    return lambda x: nn.functional.linear(x.to_mkldnn(), weight, bias).to_dense()


def _in_order(layers: nn.Sequential) -> Layer:
    return partial(nn.Sequential.forward, layers)


def _channels_last(layers: nn.Sequential) -> Layer:
    """Convolutions and pooling are quicker with a pixel's channels side by side. Callers never see that."""

    def run(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x.to(memory_format=torch.channels_last) if type(layer) is nn.Conv2d else x)
        return x.contiguous()

    return run


# Which one won, by the layers' shapes and the kind of input. Per-group networks share it.
_winners: dict[Hashable, Backend] = {}


def _choose(case: Hashable, backends: Sequence[Backend], parts: Sequence[Any], x: Tensor) -> Layer:
    """The fastest of the back ends that give what the first does. Layers may change their input."""
    if case in _winners:
        return _winners[case](*parts)
    expected, timed = backends[0](*parts)(x.clone()), []
    for backend in backends:
        with suppress(RuntimeError):  # a build without oneDNN, or a layer that needs PyTorch's own layout
            layer, seconds = backend(*parts), []
            error = 0 if backend is backends[0] else (layer(x.clone()) - expected).abs().max()
            if not error or error <= TOLERANCE * expected.abs().max():
                for trial in (x.clone(), x.clone()):
                    start = time.perf_counter()
                    layer(trial)
                    seconds.append(time.perf_counter() - start)
                timed.append((min(seconds), backend, layer))
    _, _winners[case], layer = min(timed, key=lambda trial: trial[0])
    return layer


def _is_plain(x: Tensor) -> bool:
    is_dense = torch.is_tensor(x) and x.layout == torch.strided and not x.is_nested
    return is_dense and x.is_cpu and x.dtype == torch.float32 and not x.requires_grad


class _Linear:
    """Stands in for one layer's ``forward``. The layer keeps its weights, for modules that read them."""

    def __init__(self, linear: nn.Linear) -> None:
        self._linear = linear
        self._fastest: Layer | None = None

    def __call__(self, input: Tensor) -> Tensor:
        weight, bias = self._linear.weight, self._linear.bias
        width = weight.shape[1]
        if not _is_plain(input) or input.numel() < FEWEST_ROWS * width or input.shape[-1] != width:
            return nn.functional.linear(input, weight, bias)
        x = input.reshape(-1, width)
        if self._fastest is None:
            trial, offsets = x[:TRIAL_ROWS], weight.new_zeros(len(weight)) if bias is None else bias
            backends, parts = (_eager, _transposed, _onednn), (weight.detach(), offsets.detach())
            self._fastest = _choose(weight.shape, backends, parts, trial)
        return self._fastest(x).reshape(*input.shape[:-1], len(weight))


class _Convolutions:
    """Stands in for the ``forward`` of a sequence of PyTorch's own layers."""

    def __init__(self, layers: nn.Sequential) -> None:
        self._layers = layers
        self._fastest: Layer | None = None

    def __call__(self, input: Tensor) -> Tensor:
        if not _is_plain(input) or input.ndim != 4 or not input.is_contiguous() or not len(input):
            return _in_order(self._layers)(input)
        if self._fastest is None:
            case, backends = (repr(self._layers), input.shape[1:]), (_in_order, _channels_last)
            self._fastest = _choose(case, backends, [self._layers], input[:TRIAL_IMAGES])
        return self._fastest(input)


def _is_large_linear(layer: nn.Module) -> bool:
    weight = dict(layer.named_parameters(recurse=False)).get("weight") if type(layer) is nn.Linear else None
    return weight is not None and weight.dtype == torch.float32 and weight.numel() >= SMALLEST_LAYER


def _is_plain_convolution(layer: nn.Module) -> bool:
    """Whether it is a sequence from one tensor to another, in which no code of the user's sees the layout."""
    if type(layer) is not nn.Sequential or nn.Conv2d not in map(type, layer):
        return False
    return all(
        type(part).__module__.startswith("torch.nn.modules.")
        and not isinstance(part, nn.RNNBase | nn.Unflatten)
        and not getattr(part, "return_indices", False)
        and not (part._forward_hooks or part._forward_pre_hooks)
        for part in layer.modules()
    )


def speed_up(module: nn.Module) -> None:
    """Let the large linear layers and the convolutions of a module that nobody else holds choose back ends."""
    for layer in module.modules():
        if "forward" in vars(layer):
            continue
        if isinstance(layer, nn.Linear) and _is_large_linear(layer):
            vars(layer)["forward"] = _Linear(layer)
        elif isinstance(layer, nn.Sequential) and _is_plain_convolution(layer):
            vars(layer)["forward"] = _Convolutions(layer)
