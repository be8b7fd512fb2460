"""Scoring on Spark, measuring, and retraining. Training is not timed unless a row says so."""

from functools import partial

from pyspark.sql import functions as F
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import StandardScaler

import mlflow_spark_groups as sg
from benchmarks import data, peers
from benchmarks.harness import agree, attempt, once, row
from benchmarks.product import FEATURES, pack, score_against_tuned, train, transform

DISTINCT = 20  # fitting thousands of some models takes minutes, so each key gets its own copy of one of these


def _shape(count, groups, keys="integer"):
    return f"{count:,} shuffled rows, {groups:,} groups, {len(FEATURES)} features, {keys} keys"


def _forests(bench):
    groups, count = bench.size((2200, 2_000_000), (10, 2000))
    uri = train(data.held(data.uneven(bench.spark, groups, groups * 150)), data.forest()).model_uri
    files = peers.tuned_files(sg.load_model(uri).items(), bench.path("tuned"))
    floor = peers.save_pyfunc(peers.Zeros(), FEATURES, bench.path("floor"), "string")
    df, shape = data.held(data.uneven(bench.spark, groups, count, seed=1)), _shape(count, groups, "text")

    def spark_udf(source):
        return lambda: data.checksum(peers.with_spark_udf(df, source, ["k", *FEATURES]))

    times = score_against_tuned(bench, df, uri, files, spark_udf=spark_udf(uri), floor=spark_udf(floor))
    agree(times["spark_udf"].result, times["tuned"].result)
    yield row("Small forests, `transform`", "tuned", times["ours"], times["tuned"], 4, shape)
    yield row("Small forests, `spark_udf`", "floor", times["spark_udf"], times["floor"], 0.8, shape)


def _last_step(bench, name, estimator, method):
    groups, count, distinct = bench.size((2000, 400_000, DISTINCT), (4, 400, 2))
    fitted = peers.fit_each(data.frame(distinct, distinct * 150), estimator, FEATURES)
    models = {key: fitted[key % distinct] for key in range(groups)}
    uri, files = pack(bench, models, method=method), peers.tuned_files(models.items(), bench.path("tuned"))
    times = score_against_tuned(bench, data.rows(bench.spark, groups, count, seed=1), uri, files, method)
    yield row(f"{name}, `transform`", "tuned", times["ours"], times["tuned"], 5, _shape(count, groups))


def _beside_transform(bench):
    """Calls and options that should cost little more than `transform` alone."""
    groups, count = bench.size((2000, 2_000_000), (4, 400))
    history, df = data.rows(bench.spark, groups, groups * 100), data.rows(bench.spark, groups, count, seed=1)

    def trained(**options):
        return train(history, data.forest(), test_size=0.2, **options).model_uri

    def against_plain(name, job, goal, check):
        times = bench.race({"ours": job, "plain": partial(transform, plain, df)})
        check(times["ours"].result, times["plain"].result)
        shape = _shape(count, groups)
        yield row(
            f"Small forests, {name}", "ours, `transform` alone", times["ours"], times["plain"], goal, shape
        )

    def check_error(overall, _):
        error = sg.load_model(plain).transform(df).agg(F.mean(F.abs(F.col("y") - F.col("prediction"))))
        agree(overall["mae"], error.first()[0])

    def option(name, value, check):
        job = partial(transform, trained(**{name: value}), df)
        yield from against_plain(f"`transform` with `{name}={value}`", job, 1 / 2, check)

    def evaluate():
        return sg.evaluate(sg.load_model(plain), df).overall

    plain = trained()
    yield from attempt("evaluate", against_plain, "`evaluate`", evaluate, 1 / 1.5, check_error)
    yield from attempt("interval", option, "interval", 0.9, agree)
    yield from attempt("pool", option, "pool", True, partial(agree, tolerance=0.25))  # a blend lies nearby


def _many_forests(bench):
    groups, count = bench.size((20_000, 2_000_000), (10, 2000))
    df = data.rows(bench.spark, groups, groups * 100)
    anew = once(lambda: train(df, data.forest()))
    uri = anew.result.model_uri
    changed = data.held(df.withColumn("y", F.col("y") + (F.col("k") % 100 == 0).cast("int")))
    again = bench.race({"": lambda: train(changed, data.forest(), base=uri)}, [])[""]
    assert (sg.load_model(again.result.model_uri).groups.origin == "fitted").sum() == -(-groups // 100)
    yield row("Retrain 1% of small forests, `base=`", "ours, anew", again, anew, 5, data.shape(groups, 100))
    if not bench.quick:
        files = peers.tuned_files(sg.load_model(uri).items(), bench.path("tuned"))
        times = score_against_tuned(bench, data.rows(bench.spark, groups, count, seed=1), uri, files)
        yield row(
            "Small forests, `transform`", "tuned", times["ours"], times["tuned"], 5, _shape(count, groups)
        )
        bench.restart()  # the peer's models take gigabytes in each worker


def run(bench):
    yield from attempt("Small forests", _forests, bench)
    last_steps = {
        "`IsolationForest(20)`": (IsolationForest(n_estimators=20, random_state=0), "predict"),
        "`KMeans`": (KMeans(random_state=0), "predict"),
        "`MLPRegressor`": (MLPRegressor(random_state=0), "predict"),
        "`StandardScaler`": (StandardScaler(), "transform"),
        "`PCA`": (PCA(), "transform"),
    }
    for name, (estimator, method) in last_steps.items():
        yield from attempt(name, _last_step, bench, name, estimator, method)
    yield from attempt("Beside transform", _beside_transform, bench)
    yield from attempt("Many forests", _many_forests, bench)
