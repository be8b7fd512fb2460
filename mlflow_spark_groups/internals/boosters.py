"""Private names of LightGBM."""

from functools import cache


@cache
def with_aliases(parameters: tuple[str, ...]) -> set[str]:
    """Every name under which LightGBM takes these parameters."""
    from lightgbm.basic import _ConfigAliases

    return _ConfigAliases.get(*parameters)
