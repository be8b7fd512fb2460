"""Full float32 on a GPU, where PyTorch may use TF32, which keeps three digits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import backends


@contextmanager
def without_tf32() -> Iterator[None]:
    """Afterwards the process's own flags are as they were."""
    cudnn: Any = backends.cudnn
    with ExitStack() as undo:

        def change(owner: Any, flag: str, value: object, before: object) -> None:
            setattr(owner, flag, value)
            undo.callback(setattr, owner, flag, before)

        if hasattr(cudnn, "conv"):  # reading `allow_tf32` raises once a process has set these newer flags
            # A flag that is not set reads as its parent, and writing that value back would stop it from following.
            # So start with the parent of all CUDA's flags, and change only those that do not follow it.
            is_set = cudnn.fp32_precision != getattr(backends, "fp32_precision", None)
            change(cudnn, "fp32_precision", "ieee", cudnn.fp32_precision if is_set else "none")
            for operation in (cudnn.conv, cudnn.rnn, backends.cuda.matmul):
                if operation.fp32_precision == "tf32":
                    change(operation, "fp32_precision", "ieee", "tf32")
        else:
            for library in (cudnn, backends.cuda.matmul):
                if library.allow_tf32:
                    change(library, "allow_tf32", False, True)
        yield
