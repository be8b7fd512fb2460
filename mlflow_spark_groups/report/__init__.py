"""The groups table as one HTML page and a short CSV, both of which the MLflow UI previews."""

import jinja2
import numpy as np
import pyarrow as pa

from mlflow_spark_groups.report.charts import charts
from mlflow_spark_groups.report.listing import EVERY_ROW, page_data, preview_csv
from mlflow_spark_groups.report.summary import LONGEST_TEXT, Groups, number

SHOWN = 8  # rows in each of the page's short tables
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters |= {
    "number": number,
    "thousands": lambda count: "" if np.isnan(count) else f"{count:,.0f}",
}
_TEMPLATES.globals |= {"SHOWN": SHOWN, "LONGEST_TEXT": LONGEST_TEXT, "EVERY_ROW": EVERY_ROW}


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
    data, listed = page_data(view)
    page = _TEMPLATES.get_template("page.html").render(
        groups=view,
        facts=facts,
        summary=view.summary(view.metrics[:1], SHOWN),
        charts=charts(view),
        worst=view.worst(view.is_group & ~np.isnan(view.score), SHOWN),
        accepted=view.is_group & view.status["ok"],
        data=data,
        listed=listed,
    )
    return {"report.html": page.encode(errors="replace"), "groups.csv": preview_csv(view)}
