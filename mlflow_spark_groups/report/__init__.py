"""The groups table as one HTML page and a short CSV, both of which the MLflow UI previews."""

import pyarrow as pa

from mlflow_spark_groups.report.groups import Groups
from mlflow_spark_groups.report.listing import preview_csv
from mlflow_spark_groups.report.page import page

__all__ = ["render"]


def render(groups: pa.Table, keys: list[str], facts: dict[str, str]) -> dict[str, bytes]:
    """Make the files that describe a pack to a person.

    Parameters
    ----------
    groups : pyarrow.Table
        One row per group or fallback model, in key order. Key columns are named ``key0``, ``key1``, ...
        and metrics ``metric:<name>``, the headline one first.
    keys : list of str
        The user's names for the key columns.
    facts : dict
        Labelled lines for the page's header.

    Returns
    -------
    dict
        The bytes of ``report.html`` and ``groups.csv``, by name. Their size is bounded, whatever the pack's.
    """
    view = Groups(groups, keys)
    return {"report.html": page(view, facts).encode(errors="replace"), "groups.csv": preview_csv(view)}
