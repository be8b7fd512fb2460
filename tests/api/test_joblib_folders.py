"""From and to folders of one joblib file per group."""

import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import joblib
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression

import mlflow_spark_groups as sg
from mlflow_spark_groups.errors import InputError, ScoringError

X = pd.DataFrame({"x": [0.0, 1.0]})


def constant(value):
    return LinearRegression().fit(X, [value, value])


def dump(folder, files):
    for name, model in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        joblib.dump(model, folder / name, compress=3)
    return folder


def packed(folder, keys, group_by):
    sg.save_model({key: constant(i) for i, key in enumerate(keys)}, folder / "pack", group_by=group_by)
    return sg.load_model(folder / "pack")


def test_an_existing_folder_becomes_a_pack(tmp_path):
    folder = dump(tmp_path / "old", {f"{store}_rf.joblib": constant(store) for store in range(-1, 20)})
    (folder / "README.txt").write_text("not a model")
    sg.save_model(sg.read_joblib(folder, pattern="{store:d}_rf.joblib"), tmp_path / "pack")
    rows = pd.DataFrame({"store": [19, -1, 3], "x": 0.5})
    assert sg.load_model(tmp_path / "pack").predict(rows).tolist() == [19, -1, 3]


@pytest.mark.parametrize(
    ("pattern", "name", "key"),
    [
        ("{store}.joblib", "007.joblib", "007"),
        ("{store:03d}.joblib", "007.joblib", 7),
        ("{store id} (1).pkl", "a%20b (1).pkl", "a%20b"),
        ("{state}/{store:d}.joblib", "NY/7.joblib", ("NY", 7)),
        ("{state}_{store:d}.joblib", "New_York_7.joblib", ("New_York", 7)),
        ("{store}/{store}.joblib", "a/a.joblib", "a"),
        ("{day:%Y%m%d}.joblib", "20240131.joblib", date(2024, 1, 31)),
        ("{hour:%Y-%m-%dT%H}.joblib", "2024-01-31T05.joblib", datetime(2024, 1, 31, 5)),
    ],
)
def test_patterns(tmp_path, pattern, name, key):
    assert list(sg.read_joblib(dump(tmp_path, {name: "model"}), pattern)) == [(key, "model")]


@pytest.mark.parametrize(
    ("pattern", "names", "message"),
    [
        ("{store:d}.joblib", [], "is empty or does not exist"),
        (None, ["7.joblib"], "Give a pattern"),
        ("{store:d}.joblib", ["7_rf.joblib"], "No file .* matches .* like '7_rf.joblib'"),
        ("{store:d}.joblib", ["7.joblib", "07.joblib"], "'07.joblib' and '7.joblib' both have the key 7"),
        ("{a}_{b}.joblib", ["x_y_z.joblib"], "can read 'x_y_z.joblib' as"),
        ("*.joblib", ["7.joblib"], "needs a named field"),
        ("{store.joblib", ["7.joblib"], "Cannot read the pattern"),
        ("{store:f}.joblib", ["7.joblib"], "unknown type 'f'"),
        ("{day:%Y%m%d}.joblib", ["20240231.joblib"], "'20240231.joblib' does not fit"),
    ],
)
def test_refusals(tmp_path, pattern, names, message):
    with pytest.raises(InputError, match=message):
        sg.read_joblib(dump(tmp_path, dict.fromkeys(names, "model")), pattern)


def test_files_that_miss_the_pattern_are_reported(tmp_path):
    dump(tmp_path, {"7.joblib": 1, "7b.joblib": 2})
    with pytest.warns(sg.GroupsWarning, match="1 file.*'7b.joblib'"):
        assert dict(sg.read_joblib(tmp_path, "{store:d}.joblib")) == {7: 1}


def test_files_load_as_they_are_asked_for_and_a_bad_one_is_named(tmp_path):
    dump(tmp_path, {"1.joblib": "first"})
    (tmp_path / "2.joblib").write_bytes(b"half a file")
    pairs = iter(sg.read_joblib(tmp_path, "{store:d}.joblib"))
    assert next(pairs) == (1, "first")
    with pytest.raises(ScoringError, match="'2.joblib' .* did not load"):
        next(pairs)


@pytest.mark.parametrize(
    "switch", ["MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "MLFLOW_ALLOW_PICKLE_DESERIALIZATION"]
)
def test_mlflows_switches_forbid_reading(tmp_path, monkeypatch, switch):
    folder = sg.read_joblib(dump(tmp_path, {"1.joblib": 1}), "{store:d}.joblib")
    monkeypatch.setenv(switch, "false")
    with pytest.raises(ScoringError, match=switch):
        list(folder)


def assert_round_trip(folder, keys, group_by):
    files = sg.export_joblib(packed(folder, keys, group_by), folder / "out")
    assert sorted(path.name for path in folder.iterdir()) == ["out", "pack"]
    assert len({path.name.lower() for path in (folder / "out").glob("[!.]*.joblib")}) == len(keys)
    assert [joblib.load(folder / "out" / files[key]).intercept_ for key in keys] == list(range(len(keys)))
    again = sg.read_joblib(folder / "out")
    assert again.group_by == group_by
    assert {key: model.intercept_ for key, model in again} == {key: i for i, key in enumerate(keys)}


@pytest.mark.parametrize(
    "keys",
    [
        ["a/b", "a_b", "..", "../up", "A", "a", "a~5", "", " ", None, "None", "é", "x" * 400, "x" * 401],
        [2**53, 2**53 + 1, -1, None],
        [date(2024, 1, 31)],
        [datetime(2024, 1, 31, 5, tzinfo=UTC)],
        [Decimal("1.50"), Decimal("15.00")],
        [True, False],
    ],
    ids=lambda keys: type(keys[0]).__name__,
)
def test_awkward_keys_neither_escape_nor_collide(tmp_path, keys):
    assert_round_trip(tmp_path, keys, ["file"])


@given(
    st.lists(
        st.tuples(*[st.none() | st.text("aA_./~0", max_size=2)] * 2), min_size=1, max_size=6, unique=True
    )
)
def test_any_pairs_of_text_survive(tmp_path_factory, keys):
    assert_round_trip(tmp_path_factory.mktemp("keys"), keys, ["left", "right"])


def test_a_pattern_reads_an_exported_folder_with_its_true_keys(tmp_path):
    sg.export_joblib(packed(tmp_path, ["a/b", "c"], "store"), tmp_path / "out")
    assert dict(sg.read_joblib(tmp_path / "out", "{shop}.joblib")).keys() == {"a/b", "c"}
    (tmp_path / "out" / "c.joblib").unlink()
    with pytest.raises(InputError, match="lacks 1 .* 'c.joblib'"):
        sg.read_joblib(tmp_path / "out")


def test_exported_forests_and_fallbacks_open_without_this_package(tmp_path, experiment):
    from sklearn.ensemble import RandomForestRegressor

    rows = pd.DataFrame({"store": [7, 7, 8, 8], "x": [0.0, 1.0, 0.0, 1.0], "y": [1.0, 1.0, 5.0, 5.0]})
    forest = RandomForestRegressor(2, bootstrap=False)
    info = sg.train(rows, forest, group_by="store", target="y", fallback=True)
    sg.export_joblib(info.model_uri, tmp_path / "out")
    script = (
        "import sys; sys.modules['mlflow_spark_groups'] = None; import joblib;"
        "print([joblib.load(name).predict([[0.0]]).item() for name in sys.argv[1:]])"
    )
    names = ["7.joblib", "8.joblib", "fallbacks/0/model.joblib"]
    printed = subprocess.check_output([sys.executable, "-c", script, *names], cwd=tmp_path / "out", text=True)
    assert printed.strip() == "[1.0, 5.0, 3.0]"
    with pytest.warns(sg.GroupsWarning, match="fallbacks/"):
        assert len(sg.read_joblib(tmp_path / "out")) == 2


def test_an_export_overwrites_nothing_and_a_failed_one_leaves_nothing(tmp_path):
    taken = dump(tmp_path / "taken", {"1.joblib": "mine"})
    with pytest.raises(InputError, match="is not empty"):
        sg.export_joblib(packed(tmp_path, [1], "store"), taken)
    assert joblib.load(taken / "1.joblib") == "mine"

    fails_to_load = constant(0)
    fails_to_load.extra_ = type("Bad", (), {"__reduce__": lambda _: (int, ("not a number",))})()
    sg.save_model({1: constant(1), 2: fails_to_load}, tmp_path / "bad", group_by="store")
    with pytest.raises(sg.GroupsError, match="not a number"):
        sg.export_joblib(tmp_path / "bad", tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(("scheme", "bucket"), [("s3", "s3_bucket"), ("gs", "gcs_bucket")])
def test_buckets(tmp_path, request, scheme, bucket):
    uri = f"{scheme}://{request.getfixturevalue(bucket)}/models"
    sg.export_joblib(packed(tmp_path, range(12), "store"), uri)
    models = dict(sg.read_joblib(uri, "{store:d}.joblib"))
    assert {key: model.intercept_ for key, model in models.items()} == {key: key for key in range(12)}
