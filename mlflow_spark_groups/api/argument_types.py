"""The types of the arguments that `train`, `log_model` and `save_model` share."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import pandas as pd

Location = str | os.PathLike[str]
OnUnknown = Literal["error", "null"]
Precision = Literal["float32", "bfloat16", "float16"]
Predict = Callable[[Any, pd.DataFrame], object]
Hook = Callable[[Any], object]
Shapes = Mapping[str, Sequence[int]]
Requirements = str | Sequence[str]
