"""A model gets the same frame in training and through every interface, whatever the types, nulls and batches."""

import datetime as dt
import json
from decimal import Decimal

import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
from click.testing import CliRunner
from pyspark.sql import functions as F

import mlflow_spark_groups as sg
from mlflow_spark_groups.cli import main
from tests.support.data import to_spark
from tests.support.recording import Recording
from tests.support.servers import model_server

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("experiment")]
ROWS = 36
WORDS = ["NA", "007", "7", "None", "zürich", "a b"]
SUMMER = pd.to_datetime(["2024-07-01 23:30:00.000", "2024-01-01 00:00:00.250", "2024-03-10 03:00:00.000"])
# A dtype, values, and whether pandas can put a null among them.
KINDS = {
    "int8": ("int8", [-3, 0, 100], False),
    "int64": ("int64", [1, 2, 2**40], False),
    "Int32": ("Int32", [1, 2, 3], True),
    "float32": ("float32", [0.1, 2.0, -7.3], True),
    "float64": ("float64", [0.1, 1 / 3, 2.0], True),
    "nullable": ("Float64", [0.1, 4.0], True),
    "bool": ("bool", [True, False], False),
    "boolean": ("boolean", [True, False], True),
    "objects": (object, WORDS, True),
    "string": ("string", WORDS, True),
    "words": (pd.CategoricalDtype(WORDS), WORDS[:4], True),
    "sizes": (pd.CategoricalDtype(["S", "M", "L"], ordered=True), ["L", "S"], True),
    "codes": (pd.CategoricalDtype([30, 10, 20]), [10, 20, 30], True),
    "date": (object, [dt.date(2024, 2, 29), dt.date(1999, 12, 31)], True),
    "local": ("datetime64[us]", SUMMER, True),
    "tokyo": ("datetime64[ns, Asia/Tokyo]", SUMMER.tz_localize("Asia/Tokyo"), True),
    "decimal": (object, [Decimal("1.10"), Decimal("-2.25")], True),
    "array": (object, [np.float32([1, 2.5]), np.float32([0, 0.1])], True),
}


def draw(random):
    """Three stores, of which each has nulls in other columns."""
    df = pd.DataFrame(
        {"store": np.array(["NA", "007", "7"])[np.arange(ROWS) % 3], "row": np.arange(ROWS) * 1.0}
    )
    for name in random.permutation(list(KINDS))[:12].tolist():
        dtype, values, takes_nulls = KINDS[name]
        nulls = (random.random(ROWS) < 0.3) & (np.arange(ROWS) % 3 == random.integers(3)) & takes_nulls
        cells = [None if null else values[random.integers(len(values))] for null in nulls]
        df[name] = pd.Series(cells, dtype=dtype)
    return df.assign(y=df.row)


def plain(cell):
    """As a client writes a value into JSON or CSV."""
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    if pd.isna(cell):
        return None
    if isinstance(cell, dt.date):
        return cell.isoformat()
    return float(cell) if isinstance(cell, Decimal) else cell.item() if isinstance(cell, np.generic) else cell


def as_client_sends(df):
    return pd.DataFrame(
        {name: pd.Series([plain(cell) for cell in df[name].astype(object)], dtype=object) for name in df}
    )


@pytest.fixture
def session(spark):
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    yield spark
    spark.conf.unset("spark.sql.session.timeZone")
    spark.conf.unset("spark.sql.execution.arrow.maxRecordsPerBatch")


@pytest.mark.parametrize("seed", range(6))
def test_every_interface_gives_the_training_frame(seed, session, tmp_path):
    random = np.random.default_rng(seed)
    df, is_served = draw(random), seed < 2
    df = df.drop(columns="array", errors="ignore") if is_served else df  # CSV cannot hold one
    session.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", str(random.integers(1, 12)))
    source = to_spark(session, df, tmp_path) if seed % 2 else df
    uri = sg.train(source, Recording(), group_by="store", target="y", progress=False).model_uri
    model, pyfunc = sg.load_model(uri), mlflow.pyfunc.load_model(uri)
    new = df.drop(columns="y").sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)

    def check(rows, predicted):
        assert list(predicted) == rows.row.tolist()

    for batch in np.array_split(np.arange(ROWS), random.integers(1, 20)):
        rows = new.iloc[batch]
        check(rows, model.predict(rows))
        check(rows, model.transform(as_client_sends(rows)).prediction)
        check(rows, pyfunc.predict(rows).prediction)
    on_spark = to_spark(session, new, tmp_path)
    udf = mlflow.pyfunc.spark_udf(session, uri)
    for scored in (model.transform(on_spark), on_spark.withColumn("prediction", udf(F.struct(*new.columns)))):
        result = scored.select("row", "prediction").toPandas()
        assert len(result) == ROWS
        check(result, result.prediction)

    sent = as_client_sends(new)
    new.to_parquet(tmp_path / "new.parquet", index=False)
    sent.to_csv(tmp_path / "new.csv", index=False)
    for name in ["new.parquet"] + ["new.csv"] * ("array" not in new):
        done = CliRunner().invoke(
            main, ["predict", uri, str(tmp_path / name), "-o", str(tmp_path / "out.parquet")]
        )
        assert done.exit_code == 0, done.output
        check(new, pd.read_parquet(tmp_path / "out.parquet").prediction)
    if is_served:
        with model_server(uri, tmp_path) as post:
            by_json = post(json.loads(json.dumps({"dataframe_records": sent.to_dict("records")})))
            body = (tmp_path / "new.csv").read_bytes()
            by_csv = requests.post(by_json.url, body, headers={"Content-Type": "text/csv"}, timeout=60)
        for reply in (by_json, by_csv):
            assert reply.ok, reply.text[-3000:]
            check(new, [row["prediction"] for row in reply.json()["predictions"]])


@pytest.mark.parametrize("seed", range(3))
def test_training_gives_what_pandas_and_apply_in_pandas_give(seed, session, tmp_path):
    df = draw(np.random.default_rng(seed)).drop(columns="decimal", errors="ignore")  # it becomes floats
    model = sg.load_model(sg.train(df, Recording(), group_by="store", target="y").model_uri)
    for key, rows in df.groupby("store"):
        given = model[key].rows_
        expected = rows[given.columns].reset_index(drop=True)
        if "objects" in expected:
            expected["objects"] = expected.objects.where(expected.objects.notna(), np.nan)
        pd.testing.assert_frame_equal(given, expected)

    times = session.sql("select 1 store, timestamp'2024-03-01 07:00' at, date'2024-03-01' day, 1D y")
    seen = times.groupBy("store").applyInPandas(
        lambda rows: pd.DataFrame(
            {"text": [repr([*rows.dtypes[["at", "day"]], rows["at"][0], rows.day[0]])]}
        ),
        "text string",
    )
    rows = sg.load_model(sg.train(times, Recording(), group_by="store", target="y").model_uri)[1].rows_
    expected = seen.first().text
    if session.version < "4":  # which gives microseconds or nanoseconds, by the release of pyarrow
        expected = expected.replace("[us]", "[ns]")
    assert repr([*rows.dtypes, rows["at"][0], rows.day[0]]) == expected
