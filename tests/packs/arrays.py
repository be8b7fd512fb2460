"""The arrays inside a pickled model, read without any code of the library that wrote it."""

import hashlib
import io
import pickle
from functools import cache

import numpy as np

IS_NUMPY_1 = np.__version__.startswith("1.")
NUMPY_BUILDERS = ("_frombuffer", "_reconstruct", "ndarray", "dtype", "scalar")


class StandIn:
    """Takes the place of a library's class or function, and keeps what the pickle gives it."""

    def __new__(cls, *arguments):
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state):
        vars(self).update(state if isinstance(state, dict) else {"state": state})


@cache
def stand_in(module, name):
    return type(name, (StandIn,), {"__module__": module})


class Unpickler(pickle._Unpickler):
    """Python's own implementation, so that NumPy 1 can be helped to read the pickles of NumPy 2."""

    def load_build(self):
        target, state = self.stack[-2:]
        if IS_NUMPY_1 and isinstance(target, np.dtype) and state[7] > 127:  # its flags are a signed byte
            self.stack[-1] = (*state[:7], state[7] - 256, *state[8:])
        super().load_build()

    dispatch = pickle._Unpickler.dispatch | {pickle.BUILD[0]: load_build}

    def find_class(self, module, name):
        is_numpy = module.startswith("numpy") and name in NUMPY_BUILDERS
        if is_numpy and IS_NUMPY_1:
            module = module.replace("._core", ".core")
        if is_numpy or module in ("builtins", "collections"):
            return super().find_class(module, name)
        return stand_in(module, name)


def loads(data, buffers=()):
    return Unpickler(io.BytesIO(data), buffers=buffers).load()


def digests(value, path=""):
    """For each array and each saved booster in what `loads` gave, its path and a digest of its bits."""
    if isinstance(value, str) and "\nend of trees" in value:  # LightGBM; its parameters follow the trees
        value = np.frombuffer(value.partition("\nend of trees")[0].encode(), np.uint8)
    elif isinstance(value, bytearray):  # XGBoost; its configuration comes before the model
        value = np.frombuffer(value[value.index(b"Model{") :], np.uint8)
    if isinstance(value, np.ndarray) and value.dtype.names:
        parts = {name: value[name] for name in value.dtype.names}
    elif isinstance(value, np.ndarray) and value.dtype != object:
        return {path: f"{value.dtype}{list(value.shape)} {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"}
    elif isinstance(value, list | tuple | np.ndarray):
        parts = dict(enumerate(value))
    else:
        parts = vars(value) if isinstance(value, StandIn) else value if isinstance(value, dict) else {}
    return {at: text for name, part in parts.items() for at, text in digests(part, f"{path}/{name}").items()}


def record(models):
    """The digests of a dict of real models."""
    return digests(loads(pickle.dumps(models, 5)))
