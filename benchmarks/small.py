"""A small job, on a machine that has never compiled the kernel and then once more."""

from benchmarks import data, peers
from benchmarks.harness import agree, once, row
from benchmarks.product import FEATURES, train, transform


def _first_and_next(bench):
    groups = bench.size(45, 4)
    df, shape = (
        data.held(data.uneven(bench.spark, groups, groups * 150)),
        data.shape(groups, "30 to 270", keys="text"),
    )

    def ours():
        return transform(train(df, data.forest(), order_by="t").model_uri, df)

    def tuned():
        files = peers.tuned_train(df, data.forest(), FEATURES, bench.path("tuned"), order_by=["t"])
        return data.checksum(peers.tuned_score(df, FEATURES, files))

    warm, first = bench.race({"": tuned})[""], once(ours)
    agree(first.result, warm.result)
    job = "Train and score small forests"
    yield row(f"{job}: a machine's first job", "tuned, warm", first, warm, 0.25, shape)
    if not bench.quick:
        times = bench.race({"ours": ours, "tuned": tuned})
        yield row(f"{job}: again", "tuned", times["ours"], times["tuned"], 0.9, shape)


def run(bench):
    (empty := bench.path("machine")).mkdir()
    yield from bench.apart(_first_and_next, NUMBA_CACHE_DIR=str(empty / "numba"), TMPDIR=str(empty))
