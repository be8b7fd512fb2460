"""Private names of LightGBM and XGBoost."""

import ctypes
from functools import cache
from typing import Any


@cache
def with_aliases(parameters: tuple[str, ...]) -> set[str]:
    """Every name under which LightGBM takes these parameters."""
    from lightgbm.basic import _ConfigAliases

    return _ConfigAliases.get(*parameters)


def update_xgboost(booster: Any, matrix: Any, rounds: int) -> None:
    """`Booster.update` for each round, less its comparison of feature names, which takes a fifth of a small fit."""
    from xgboost.core import _LIB, _check_call

    for i in range(rounds):
        _check_call(_LIB.XGBoosterUpdateOneIter(booster.handle, ctypes.c_int(i), matrix.handle))
