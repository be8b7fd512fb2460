"""Without Spark: `predict`, pyfunc, packing, serving and the command line."""

import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier, RandomForestRegressor
from sklearn.svm import SVR

import mlflow_spark_groups as sg
from benchmarks import data, peers
from benchmarks.data import frame
from benchmarks.harness import agree, attempt, row
from benchmarks.product import FEATURES, folder_of, pack, train
from tests.support.servers import model_server


def _shape(count, groups):
    return f"{count:,} shuffled rows, {groups:,} groups, {len(FEATURES)} features"


def _against_own(bench, name, history, estimator, goals):
    """``goals`` has the target for each number of rows to score."""
    models = peers.fit_each(history, estimator, FEATURES)
    model, own = sg.load_model(pack(bench, models)), peers.DictOfModels(models, FEATURES)
    for count, goal in goals.items():
        df = frame(len(models), bench.size(count, 200), 1)
        times = bench.race({"ours": partial(model.predict, df), "own": partial(own.predict, None, df)})
        agree(times["ours"].result, times["own"].result.prediction)
        shape = _shape(len(df), len(models))
        yield row(f"{name}, `predict`", "own predict", times["ours"], times["own"], goal, shape)


def run(bench):
    history = frame(10, bench.size(20_000, 200))
    labelled = history.assign(y=np.digitize(history.y, [-1, 1]))
    deep, boosted = (
        RandomForestRegressor(bench.size(100, 5)),
        HistGradientBoostingRegressor(max_iter=bench.size(100, 5)),
    )
    cases = {
        "Forests of 100 trees, fitted on 2,000 rows": (history, deep, {100_000: 2, 1000: 1}),
        "Small forests": (history, data.forest(), {500_000: 1}),
        "Scaler, `Ridge`": (history, data.linear(), {500_000: 1}),
        "`HistGradientBoostingRegressor`": (history, boosted, {500_000: 1}),
        "Classifiers of 10 trees of depth 8": (
            labelled,
            RandomForestClassifier(10, max_depth=8),
            {500_000: 1},
        ),
        "`SVR`, which is not compiled": (frame(*bench.size((1000, 50_000), (4, 200))), SVR(), {20_000: None}),
    }
    for name, arguments in cases.items():
        yield from attempt(name, _against_own, bench, name, *arguments)
    yield from attempt("Small forests", _small_forests, bench, bench.size(1000, 10))


def _small_forests(bench, groups):
    df = frame(groups, groups * 200)
    times = bench.race(
        {
            "ours": lambda: train(df, data.forest()),
            "loop": lambda: peers.fit_each(df, data.forest(), FEATURES),
        },
        [lambda: train(df[df.k < 10], data.forest())],
    )
    yield row(
        "Train small forests on one core", "a loop", times["ours"], times["loop"], 1, data.shape(groups, 200)
    )
    folder, models = folder_of(times["ours"].result), times["loop"].result
    new, model = frame(groups, bench.size(200, 10), 1).drop(columns="y"), sg.load_model(folder)
    singles = [new.iloc[[i]] for i in range(len(new))]
    arrays = [(models[one.k.iloc[0]], one[FEATURES].to_numpy()) for one in singles]
    ours, own = (
        bench.per_call(model.predict, singles),
        bench.per_call(lambda pair: pair[0].predict(pair[1]), arrays),
    )
    agree(ours.result, own.result)
    yield row("Small forests, `predict` of one row", "own predict", ours, own, 5, f"1 row, {groups:,} groups")
    if not bench.quick:
        by_hand = peers.save_pyfunc(peers.DictOfModels(models, FEATURES), FEATURES, bench.path("dict"))
        ours, theirs = (_served(bench, source, new.head(100)) for source in (folder, by_hand))
        agree(ours.result, theirs.result)
        yield row(
            "Small forests, `mlflow models serve`", "dict pyfunc", ours, theirs, None, _shape(100, groups)
        )
        files = peers.joblib_files(models, bench.path("files"))
        yield _command_line(bench, folder, files, frame(groups, groups * 10, 2))


def _served(bench, folder, rows):
    body = {"dataframe_split": rows.to_dict("split", index=False)}
    with model_server(folder, bench.folder) as post:
        return bench.per_call(
            lambda _: [own["prediction"] for own in post(body).json()["predictions"]],
            range(20),
        )


_SCRIPT = """
import sys, joblib, pandas as pd
df = pd.read_parquet(sys.argv[2])
for key, rows in df.groupby("k").groups.items():
    model = joblib.load(f"{sys.argv[1]}/{key}.joblib")
    df.loc[rows, "prediction"] = model.predict(df.loc[rows].filter(like="x").to_numpy())
df.to_parquet(sys.argv[3])
"""


def _command_line(bench, folder, files, df):
    df.to_parquet(source := f"{bench.path('rows')}.parquet")

    def call(*command):
        target = f"{bench.path('scored')}.parquet"
        subprocess.run([sys.executable, *command, target], check=True, capture_output=True)
        return pd.read_parquet(target).prediction

    times = bench.race(
        {
            "ours": lambda: call("-m", "mlflow_spark_groups.cli", "predict", folder, source, "--output"),
            "script": lambda: call("-c", _SCRIPT, files, source),
        }
    )
    agree(times["ours"].result, times["script"].result)
    shape = _shape(len(df), df.k.nunique())
    return row(
        "Small forests, the `predict` command", "a script on joblib files", *times.values(), None, shape
    )
