"""The groups table as one HTML page and a short CSV, both of which the MLflow UI previews."""

from collections.abc import Callable

import pyarrow as pa

from mlflow_spark_groups.frameworks.forecaster.stored import Forecaster
from mlflow_spark_groups.report.charts import charts
from mlflow_spark_groups.report.listing import EVERY_ROW, PAGE_ROWS, page_table, preview_csv
from mlflow_spark_groups.report.pages import SHOWN, page
from mlflow_spark_groups.report.ranking import Ranking
from mlflow_spark_groups.report.series import series_charts
from mlflow_spark_groups.report.summary import COMPARISONS, Groups
from mlflow_spark_groups.report.verdict import findings


def render(
    groups: pa.Table,
    keys: list[str],
    facts: dict[str, str],
    select: str = "",
    interval: float | None = None,
    forecaster: Callable[[int], Forecaster] | None = None,
) -> dict[str, bytes]:
    """Make the files that describe a pack to a person.

    Parameters
    ----------
    groups : pyarrow.Table
        One row per group or fallback model, in key order. Key columns are named ``key0``, ``key1``, ...
        and metrics ``metric:<name>``.
    keys : list of str
        The user's names for the key columns.
    facts : dict
        Labelled lines for the page's header.
    select : str
        The headline metric. By default it is the table's first.
    interval : float, optional
        The coverage that the prediction intervals aim at.
    forecaster : callable, optional
        Loads an entry of a pack of forecasters, so that some of its series can be drawn.

    Returns
    -------
    dict
        The bytes of ``report.html`` and ``groups.csv``, by name. Their size is bounded, whatever the pack's.
    """
    view = Groups(groups, keys, select)
    # These come before the ranking, so that their arrays and its are not in memory together.
    found, drawn = list(findings(view, facts, interval)), list(charts(view))
    drawn += series_charts(view, forecaster, interval) if forecaster else []
    summary, causes = view.summary([view.headline], most_causes=0), view.causes(SHOWN)
    ranking = Ranking(view)
    notable = ranking.notable(PAGE_ROWS)
    html = page(
        "page.html",
        groups=view,
        facts=facts,
        findings=found,
        summary=summary,
        causes=causes,
        charts=drawn,
        ranking=ranking,
        compared=[name for kind in ("", *COMPARISONS) if (name := kind + view.headline) in view.metrics][:3],
        accepted=view.is_group & view.status["ok"],
        listing=page_table(ranking, notable),
        EVERY_ROW=EVERY_ROW,
    )
    return {"report.html": html, "groups.csv": preview_csv(ranking, notable)}
