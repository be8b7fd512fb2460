"""Each pack runs its own copy of the user's code, and holds no more of it than its models use."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import joblib
import pandas as pd
import pyarrow.parquet as pq
import pytest

import mlflow_spark_groups as sg
from mlflow_spark_groups.api.model import pack_of
from mlflow_spark_groups.errors import ScoringError
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.pack.code import pickling, restoring
from mlflow_spark_groups.pack.code.needs import stored_definitions
from tests.support.data import saved, to_spark, trained

pytestmark = pytest.mark.core
ROWS = pd.DataFrame({"store": [1, 2], "x": 1.0, "sales": 0.0})
MODEL = """
{top}
class Model:
    def fit(self, X, y):
        return self
    def predict(self, X):
        {inside}
        return X.x * {factor}
"""
WAYS = {
    "global module": ("import shop.rates", "pass", "shop.rates.RATE"),
    "imported name": ("from shop.rates import rate", "pass", "rate()"),
    "import when called": ("", "import shop.rates", "shop.rates.rate()"),
    "relative import when called": ("", "from .rates import RATE", "RATE"),
    "computed name": ("from . import rates", "name = 'ra' + 'te'.lower()", "getattr(rates, name)()"),
}


def shop_model(write_module, rate, way="import when called"):
    write_module("shop.rates", f"import functools\nRATE = {rate}\n@functools.cache\ndef rate(): return RATE")
    top, inside, factor = WAYS[way]
    source = MODEL.format(top=top, inside=inside, factor=factor)
    module = write_module("shop.model", source)
    sys.modules["shop"].rates = sys.modules["shop.rates"]
    return module.Model()


def everything_in(folder):
    shards = [
        data for file in folder.glob("shards/*.parquet") for data in pq.read_table(file)["model"].to_pylist()
    ]
    return b"".join([*shards, *(file.read_bytes() for file in folder.glob("*.pkl"))])


@pytest.mark.parametrize("as_source", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_two_versions_of_a_module_score_in_turn(write_module, tmp_path, way, as_source):
    options = {"features": ["x"], "code_paths": [write_module.folder / "shop"] if as_source else None}
    packs = [
        saved({1: shop_model(write_module, rate, way)}, tmp_path / str(rate), **options) for rate in (2, 3)
    ]
    live = shop_model(write_module, 50, way)
    assert [packs[i].predict(ROWS[:1])[0] for i in (0, 1, 0, 1)] == [2, 3, 2, 3]
    assert live.predict(ROWS)[0] == 50
    mixed = saved({1: packs[0][1], 2: packs[1][1], 3: live}, tmp_path / "mixed", features=["x"])
    assert mixed.predict(pd.DataFrame({"store": [1, 2, 3], "x": 1.0})).tolist() == [2, 3, 50]


def test_a_stored_module_finds_its_neighbours_through_importlib_and_in_child_processes(
    write_module, tmp_path
):
    write_module("rates", "RATE = 2")
    source = MODEL.format(
        top="import importlib", inside="pass", factor="importlib.import_module('rates').RATE"
    )
    model = write_module("dynamic", source).Model()
    pack = saved(
        {1: model}, tmp_path / "p", features=["x"], code_paths=list(write_module.folder.glob("*.py"))
    )
    write_module("rates", "RATE = 50")
    assert pack.predict(ROWS[:1])[0] == 2
    script = (
        "import pickle, sys; sys.path[:], data = pickle.load(sys.stdin.buffer); m, X = pickle.loads(data)"
    )
    sent = pickle.dumps((sys.path, pickle.dumps((pack[1], ROWS))))
    done = subprocess.run([sys.executable, "-c", f"{script}; print(m.predict(X)[0])"], input=sent, stdout=-1)
    assert float(done.stdout) == 2


@pytest.mark.parametrize("as_source", [False, True])
def test_carried_models_keep_their_code_and_unused_code_is_dropped(
    write_module, experiment, tmp_path, as_source
):
    options = {"code_paths": [write_module.folder / "shop"] if as_source else None}
    first = trained(ROWS, shop_model(write_module, 2), **options)
    same = trained(ROWS, shop_model(write_module, 2), base=first, **options)
    assert set(same.groups.origin) == {"carried"}
    second = trained(ROWS[1:], shop_model(write_module, 3), base=same, **options)
    copy = saved(second, tmp_path / "copy", **options)
    third = trained(ROWS[:1], shop_model(write_module, 4), base=copy, **options)
    assert [pack.predict(ROWS).tolist() for pack in (second, copy, third)] == [[2, 3], [2, 3], [4, 3]]
    zips = [file for file in pack_of(third).manifest.files if file.name.endswith(".zip")]
    assert len(zips if as_source else stored_definitions(pack_of(third))) == 2


@pytest.mark.parametrize("as_source", [False, True])
def test_a_reused_worker_runs_each_jobs_code(spark, write_module, experiment, tmp_path, as_source):
    df = to_spark(spark, ROWS, tmp_path)
    options = {"code_paths": [write_module.folder / "shop"] if as_source else None}
    packs = [trained(df, shop_model(write_module, rate), **options) for rate in (2, 3)]
    assert [set(pack.groups.train_mae) for pack in packs] == [{2}, {3}]
    assert [set(packs[i].transform(df).toPandas().prediction) for i in (0, 1, 0)] == [{2}, {3}, {2}]


@pytest.mark.parametrize("read", ["settings.SCALE", "getattr(settings, 'SCALE')", "scale_of(settings)"])
def test_only_what_is_read_is_stored_and_only_once(write_module, tmp_path, monkeypatch, read):
    monkeypatch.setenv("SHOP_OFFSET", "1000")
    monkeypatch.setenv("SHOP_LOGIN", "from-the-environment")
    write_module(
        "settings", "from os import environ\nSCALE = 2\nUNREAD = 'unread-value'\nNOTE = 'read-value-1'"
    )
    top = "import settings\ndef scale_of(options): return options.SCALE"
    factor = f"{read} + int(settings.environ['SHOP_OFFSET'])"
    module = write_module("scaled", MODEL.format(top=top, inside="settings.NOTE", factor=factor))
    pack = saved({key: module.Model() for key in range(20)}, tmp_path / "p", features=["x"])
    stored = everything_in(tmp_path / "p")
    assert stored.count(b"read-value-1") == 1
    assert b"unread-value" not in stored and b"from-the-environment" not in stored
    monkeypatch.setenv("SHOP_OFFSET", "10")
    assert pack.predict(ROWS).tolist() == [12, 12]


def test_a_groups_own_values_stay_with_its_model(write_module, tmp_path):
    source = """
        OFFSET = 0
        def line(slope):
            class Line:
                def predict(self, X):
                    return X.x * slope + OFFSET
            return Line()
    """
    module = write_module("lines", source)

    def pairs():
        for key in range(1, 9):
            module.OFFSET = 100 * (key > 1)
            yield key, module.line(key)

    pack = saved(pairs(), tmp_path / "p", features=["x"])
    assert pack.predict(ROWS).tolist() == [1, 102]
    assert len(stored_definitions(pack_of(pack))) == 2


KINDS = """
    import abc, dataclasses, enum, functools, typing
    import scipy.special
    T, Rate = typing.TypeVar("T"), typing.NewType("Rate", float)
    class Mode(enum.Enum):
        UP = 1
    class Pair(typing.NamedTuple):
        left: Rate = 1
    @dataclasses.dataclass(frozen=True)
    class Step(typing.Generic[T]):
        mode: Mode
        pair: Pair = Pair()
    @functools.lru_cache(8)
    def factorial(n):
        return n * factorial(n - 1) if n else 1
    def warm():
        global WARM
        WARM = 10
    class Base(abc.ABC):
        def predict(self, X):
            warm()
            return X.x * WARM
    class Model(Base):
        def __init__(self):
            self.step = Step(Mode.UP)
        @property
        def is_up(self):
            return isinstance(self.step, Step) and self.step.mode is Mode.UP
        def predict(self, X):
            import rates
            return super().predict(X) * self.is_up * factorial(3) * scipy.special.expit(0) * rates.RATE
    def predict(model, rows):
        return model.predict(rows) * isinstance(model, Base)
"""


def test_code_of_every_kind_keeps_its_meaning_in_packs_and_in_plain_joblib_files(write_module, tmp_path):
    write_module("rates", "RATE = 2")
    module = write_module("kinds", KINDS)
    pack = saved({1: module.Model()}, tmp_path / "p", features=["x"], predict=module.predict)
    expected = module.Model().predict(ROWS)[0]
    write_module("rates", "RATE = 50")
    assert pack.predict(ROWS[:1])[0] == expected == 60
    with pytest.warns(UserWarning, match="functions, which are not exported"):
        sg.export_joblib(pack, tmp_path / "files")
    assert b"\x8c\x13mlflow_spark_groups\x94" not in (tmp_path / "files" / "1.joblib").read_bytes()
    assert type(joblib.load(tmp_path / "files" / "1.joblib")) is not module.Model
    script = (
        "import sys; sys.modules['mlflow_spark_groups'] = None; import joblib, pandas;"
        "print(joblib.load('files/1.joblib').predict(pandas.DataFrame({'x': [1.0]}))[0])"
    )
    assert float(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) == expected


def test_entries_decode_before_there_is_a_pack(write_module):
    seen = set()
    entry = entries.encode(shop_model(write_module, 2), ["x"], seen)
    with pickling.decoding(seen):
        assert entries.decode(entry).predict(ROWS)[0] == 2


def test_pickles_of_format_1_leave_live_classes_and_each_other_alone():
    source = MODEL.format(top="", inside="pass", factor="RATE")
    exec(source, names := {"__name__": "__main__"})
    pickles = [names.update(RATE=rate) or cloudpickle.dumps(names["Model"]()) for rate in (2, 3)]
    names["RATE"] = 50
    with restoring.Scope({}, {}.get).entered():
        models = [pickling.loads(data) for data in pickles]
    assert [model.predict(ROWS)[0] for model in (*models, names["Model"]())] == [2, 3, 50]


def test_a_pack_of_format_1_prefers_its_stored_module_and_so_does_its_copy(write_module, tmp_path):
    kept = Path(__file__).parents[2] / "packs" / "v1"
    expected = json.loads((kept / "expected.json").read_text())
    write_module("kept_line", "def predict(slope, rows): return 0 * rows.price")
    pack = sg.load_model(shutil.copytree(kept / "function", tmp_path / "old"))
    for model in (pack, saved(pack, tmp_path / "copy")):
        predictions = model.predict(pd.DataFrame(expected["rows"]))
        assert predictions == pytest.approx(expected["predictions"]["function"])


@pytest.mark.parametrize(
    "switch", ["MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "MLFLOW_ALLOW_PICKLE_DESERIALIZATION"]
)
def test_switches_forbid_every_pickle_but_those_just_made(switch, monkeypatch):
    monkeypatch.setenv(switch, "false")
    seen = set()
    data = pickling.dumps(lambda x: x + 1, seen)
    with pickling.decoding(seen):
        assert pickling.loads(data)(1) == 2
        with restoring.Scope({}, {}.get).entered(), pytest.raises(ScoringError, match=switch):
            pickling.loads(data)
    with pytest.raises(ScoringError, match=switch):
        pickling.loads(data)
