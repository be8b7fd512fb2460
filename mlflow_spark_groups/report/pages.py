"""The templates in ``templates/``, which escape every value. A page extends ``base.html``."""

from typing import Any

import jinja2
import numpy as np

from mlflow_spark_groups.report.text import LONGEST_TEXT, number, percent

SHOWN = 8  # rows in each of a page's short tables
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.filters |= {
    "number": number,
    "percent": percent,
    "thousands": lambda count: "" if np.isnan(count) else f"{count:,.0f}",
}
_TEMPLATES.globals |= {"SHOWN": SHOWN, "LONGEST_TEXT": LONGEST_TEXT}


def page(template: str, **values: Any) -> bytes:
    return _TEMPLATES.get_template(template).render(values).encode(errors="replace")
