"""The fastest way to run a large linear layer on this processor, found by trying each on the first batch."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

Layer = Callable[[Tensor], Tensor]
Backend = Callable[[Tensor, Tensor], Layer]
SMALLEST_LAYER = 1 << 17  # weights; in a smaller one there is nothing to win
FEWEST_ROWS, TRIAL_ROWS = 64, 256
TOLERANCE = 3e-6  # of the layer's largest output: rounding, and well inside the promised 1e-5


def _eager(weight: Tensor, bias: Tensor) -> Layer:
    return lambda x: nn.functional.linear(x, weight, bias)


def _transposed(weight: Tensor, bias: Tensor) -> Layer:
    columns = weight.t().contiguous()
    return lambda x: torch.addmm(bias, x, columns)


def _onednn(weight: Tensor, bias: Tensor) -> Layer:
    weight, bias = weight.to_mkldnn(), bias.to_mkldnn()
    return lambda x: nn.functional.linear(x.to_mkldnn(), weight, bias).to_dense()


def _sparse(weight: Tensor, bias: Tensor) -> Layer:
    from mlflow_spark_groups.compiled import sparse

    tiles = sparse.tile_weights(weight.numpy())

    def run(x: Tensor) -> Tensor:
        out = torch.empty(len(x), len(bias), dtype=torch.float32)
        sparse.linear(x.contiguous().numpy(), tiles, bias.numpy(), out.numpy())
        return out

    return run


# Which one won, by a layer's shape and whether its input was sparse. Per-group networks share it.
_winners: dict[tuple[torch.Size, bool], Backend] = {}


def _choose(weight: Tensor, bias: Tensor, x: Tensor) -> Layer:
    is_sparse = bool((x == 0).float().mean() > 0.3 and weight.isfinite().all())
    if (case := (weight.shape, is_sparse)) in _winners:
        return _winners[case](weight, bias)
    expected, timed = _eager(weight, bias)(x), []
    for backend in (_eager, _transposed, _onednn, *[_sparse] * is_sparse):
        with suppress(RuntimeError):  # a build without oneDNN
            layer, seconds = backend(weight, bias), []
            if backend is _eager or (layer(x) - expected).abs().max() <= TOLERANCE * expected.abs().max():
                for _ in range(2):
                    start = time.perf_counter()
                    layer(x)
                    seconds.append(time.perf_counter() - start)
                timed.append((min(seconds), backend, layer))
    _, _winners[case], layer = min(timed, key=lambda trial: trial[0])
    return layer


class _Forward:
    """Stands in for one layer's ``forward``. The layer keeps its weights, for modules that read them."""

    def __init__(self, linear: nn.Linear) -> None:
        self._linear = linear
        self._fastest: Layer | None = None

    def __call__(self, input: Tensor) -> Tensor:
        weight, bias = self._linear.weight, self._linear.bias
        is_plain = (
            input.is_cpu
            and input.dtype == torch.float32
            and input.layout == torch.strided
            and not input.is_nested
        )
        if (
            not is_plain
            or input.requires_grad
            or input.numel() < FEWEST_ROWS * weight.shape[1]
            or input.shape[-1] != weight.shape[1]
        ):
            return nn.functional.linear(input, weight, bias)
        x = input.reshape(-1, weight.shape[1])
        if self._fastest is None:
            offsets = weight.new_zeros(len(weight)) if bias is None else bias
            self._fastest = _choose(weight.detach(), offsets.detach(), x[:TRIAL_ROWS])
        return self._fastest(x).reshape(*input.shape[:-1], len(weight))


def speed_up(module: nn.Module) -> None:
    """Let each large, plain linear layer of a module that nobody else holds choose its back end."""
    for layer in module.modules():
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        is_plain = type(layer) is nn.Linear and "forward" not in vars(layer)
        if (
            is_plain
            and weight is not None
            and weight.dtype == torch.float32
            and weight.numel() >= SMALLEST_LAYER
        ):
            layer.forward = _Forward(layer)
