"""Train through the command line, and get the same answers from scikit-learn called directly."""

import io
import json

import pandas as pd
from sklearn.linear_model import Ridge

ROLES = ("--group-by", "store", "--target", "units")


def train(cli, *options, data="sales.csv", estimator="Ridge(alpha=2)"):
    return json.loads(cli("train", data, *ROLES, "--estimator", estimator, "--json", *options))


def table(text):
    return pd.read_csv(io.StringIO(text), dtype={"store": str}, keep_default_na=False)


def expected(sales, estimator=None, method="predict"):
    estimator, parts = estimator or Ridge(alpha=2), []
    for _, rows in sales.groupby("store"):
        values = getattr(estimator.fit(rows[["price"]], rows["units"]), method)(rows[["price"]])
        parts.append(pd.DataFrame(values, rows.index))
    return pd.concat(parts).sort_index().squeeze()
