"""Without Spark: `predict`, pyfunc, packing, serving and the command line."""

import subprocess
import sys

import joblib
import mlflow
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier, RandomForestRegressor
from sklearn.svm import SVR

import mlflow_spark_groups as sg
from benchmarks import data, peers
from benchmarks.harness import agree, per_call, row
from tests.support.servers import model_server

FEATURES = data.names()


def frame(groups, count, seed=0):
    random = np.random.default_rng(seed)
    df = pd.DataFrame(random.normal(size=(count, len(FEATURES))), columns=FEATURES)
    df["k"] = random.permutation(count) % groups
    return df.assign(y=df.x0 * (1 + df.k % 5) + np.sin(2 * df.x1) + 0.3 * random.normal(size=count))


def fit_each(df, estimator):
    """On NumPy slices, as the tuned peer does."""
    X, y = df[FEATURES].to_numpy(), df.y.to_numpy()
    return {key: clone(estimator).fit(X[rows], y[rows]) for key, rows in df.groupby("k").indices.items()}


def pack(bench, models):
    sg.save_model(
        models,
        path := bench.path("pack"),
        group_by="k",
        features=FEATURES,
        input_example=frame(1, 2).drop(columns="y"),
    )
    return path


def _against_own(bench, job, models, df, target):
    model = sg.load_model(pack(bench, models))
    own = peers.DictOfModels(models, FEATURES)
    times = bench.race({"ours": lambda: model.predict(df), "own": lambda: own.predict(None, df).prediction})
    agree(times["ours"].result, times["own"].result)
    return row(job, "own predict", times["ours"], times["own"], target)


def run(bench):
    groups, trees = bench.size(20, 2), bench.size(100, 5)
    deep = fit_each(
        frame(groups, groups * bench.size(2000, 200)), RandomForestRegressor(trees, random_state=0, n_jobs=-1)
    )
    deep = {key: model.set_params(n_jobs=None) for key, model in deep.items()}
    for count, target in ((bench.size(200_000, 2000), 2), (2000, 1)):
        yield _against_own(
            bench,
            f"Score {count:,} rows, {groups} forests of {trees} deep trees",
            deep,
            frame(groups, count, 1),
            target,
        )
    del deep
    train = frame(10, bench.size(20_000, 1000))
    new = frame(10, bench.size(500_000, 2000), 1)
    shapes = {
        "small forests": (train, data.forest()),
        "linear models": (train, data.linear()),
        "boosted models": (train, HistGradientBoostingRegressor(max_iter=bench.size(100, 5))),
        "forest classifiers": (
            train.assign(y=np.digitize(train.y, [-1, 1])),
            RandomForestClassifier(10, max_depth=8),
        ),
    }
    for name, (rows, estimator) in shapes.items():
        yield _against_own(bench, f"Score {len(new):,} rows, 10 {name}", fit_each(rows, estimator), new, 1)
    groups = bench.size(1000, 20)
    yield _against_own(
        bench,
        f"Score {groups * 20:,} rows, {groups:,} SVR, not compiled",
        fit_each(frame(groups, groups * 50), SVR()),
        frame(groups, groups * 20, 1),
        None,
    )
    yield from _small_forests(bench, groups)


def _small_forests(bench, groups):
    df = frame(groups, groups * 200)
    times = bench.race(
        {
            "ours": lambda: sg.train(df, data.forest(), group_by="k", target="y", progress=False),
            "loop": lambda: fit_each(df, data.forest()),
        }
    )
    yield row(f"Train {groups:,} forests on pandas", "a loop", times["ours"], times["loop"])
    uri, models = times["ours"].result.model_uri, times["loop"].result

    def dump_each():
        (folder := bench.path("files")).mkdir()
        for key, own in models.items():
            joblib.dump(own, folder / f"{key}.joblib", compress=3)
        return folder

    times = bench.race(
        {"ours": lambda: sg.log_model(models, group_by="k", features=FEATURES), "recipe": dump_each}
    )
    yield row(f"log_model of {groups:,} forests from a dict", "recipe", times["ours"], times["recipe"])
    files, new = times["recipe"].result, frame(groups, 200, 1).drop(columns="y")
    singles, model = [new.iloc[[i]] for i in range(len(new))], sg.load_model(uri)
    arrays = [(models[one.k.iloc[0]], one[FEATURES].to_numpy()) for one in singles]
    ours = per_call(model.predict, singles)
    own = per_call(lambda pair: pair[0].predict(pair[1]), arrays)
    agree(ours.result, own.result)
    yield row("Score one row, warm, predict", "own predict", ours, own, 5)

    by_hand = peers.save_pyfunc(peers.DictOfModels(models, FEATURES), FEATURES, bench.path("dict"))
    ours, theirs = (per_call(mlflow.pyfunc.load_model(source).predict, singles) for source in (uri, by_hand))
    yield row("Score one row, warm, pyfunc", "dict pyfunc", ours, theirs)
    folder = mlflow.artifacts.download_artifacts(uri)
    ours, theirs = (_served(bench, source, new.head(100)) for source in (folder, by_hand))
    agree(ours.result, theirs.result)
    yield row("Serve a request of 100 rows", "dict pyfunc", ours, theirs)
    yield _command_line(bench, folder, files, frame(groups, groups * 10, 2))


def _served(bench, folder, rows):
    body = {"dataframe_split": rows.to_dict("split", index=False)}
    with model_server(folder, bench.folder) as post:
        return per_call(
            lambda _: [own["prediction"] for own in post(body).json()["predictions"]],
            range(bench.size(20, 2)),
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
    return row(
        f"Command line: start, score {len(df):,} rows", "recipe script", times["ours"], times["script"]
    )
