"""Build an estimator from the way that Python would spell it."""

import ast
import os
import pkgutil
import sys
from contextlib import suppress
from typing import Any

from mlflow_spark_groups.errors import InputError

DEFAULT = "RandomForestRegressor"
_EXAMPLES = "such as 'Ridge(alpha=2)', 'lightgbm.LGBMRegressor' or 'my_module.pipeline'"


def build_estimator(text: str) -> Any:
    """Read a name, or a call of one with literal keyword arguments. The text itself is never run."""
    try:
        node = ast.parse(text.strip(), mode="eval").body
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        params = {keyword.arg or "**": ast.literal_eval(keyword.value) for keyword in call.keywords}
        if call.args:
            raise ValueError("an argument has no name")
    except (SyntaxError, ValueError) as error:
        raise InputError(
            f"Cannot read the estimator {text!r}. Write parameters as name=literal, {_EXAMPLES}."
        ) from error
    found = _find(ast.unparse(call.func))
    if not hasattr(found, "fit"):
        raise InputError(f"{text!r} has no fit method. Name an estimator, {_EXAMPLES}.")
    try:
        if isinstance(found, type):
            return found(**params)
        return found.set_params(**params) if params else found
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot build {text!r}: {error}. Correct its parameters.") from error


def with_encoder(forest: Any, rows: Any, features: list[str]) -> Any:
    """The default estimator, behind a step that numbers the values of text features, if there are any."""
    import pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OrdinalEncoder

    in_pandas = isinstance(rows, pd.DataFrame)
    kinds = (
        {name: pd.api.types.infer_dtype(rows[name]) for name in features} if in_pandas else dict(rows.dtypes)
    )
    if not (text := [name for name in features if kinds.get(name) in ("string", "categorical")]):
        return forest
    for name in features if in_pandas else ():
        if kinds[name] == "integer" and rows[name].hasnans:  # a ColumnTransformer refuses pd.NA
            rows[name] = rows[name].astype(float)
    # A forest takes missing values, which an unseen one thus becomes.
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=float("nan"))
    step = make_column_transformer((encoder, text), remainder="passthrough", verbose_feature_names_out=False)
    return make_pipeline(step, forest)


def _forecaster(name: str) -> Any:
    from mlflow_spark_groups.frameworks.forecaster.library import quiet

    with suppress(ImportError, AttributeError), quiet("prophet.plot"):
        return pkgutil.resolve_name(f"{'prophet' if name == 'Prophet' else 'statsforecast.models'}:{name}")
    raise KeyError(name)


def _find(name: str) -> Any:
    try:
        if "." not in name:
            from sklearn.utils import all_estimators

            return dict(all_estimators()).get(name) or _forecaster(name)
        sys.path.append(os.getcwd())
        return pkgutil.resolve_name(name)
    except (KeyError, ImportError, AttributeError, ValueError) as error:
        why = (
            "scikit-learn has none of that name, nor has an installed statsforecast or Prophet"
            if isinstance(error, KeyError)
            else error
        )
        raise InputError(f"Cannot find the estimator {name!r}: {why}. Name one {_EXAMPLES}.") from error
