"""Private names of pandas."""

from typing import Any

import pandas as pd


def column_values(frame: pd.DataFrame, position: int) -> Any:
    """A column's NumPy or extension array. Building a Series would cost more than scoring a row."""
    return frame._get_column_array(position)
