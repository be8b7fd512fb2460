"""Bundles that MLeap wrote, and bundles that are damaged or too large."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlflow_spark_groups as sg
from mlflow_spark_groups.mleap import archive
from mlflow_spark_groups.pack.sizes import json_items
from tests.mleap.cases import assert_same, assert_scores_like_spark

PUBLISHED = Path(__file__).parents[3] / "shared" / "data" / "mleap"
RECORDED = Path(__file__).with_name("recorded")  # by with_jars.py
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="MLeap's published bundles are absent")


def files_of(name):
    with zipfile.ZipFile(RECORDED / f"{name}.zip") as file:
        return {own.filename: file.read(own).decode() for own in file.infolist() if not own.is_dir()}


def load(tmp_path, files):
    (tmp_path / "a.zip").write_bytes(files if isinstance(files, bytes) else archive.zipped(files))
    return sg.load_mleap(tmp_path / "a.zip")


def edited(name, old, new):
    files = files_of(name)
    assert any(old in text for text in files.values())
    return {file: text.replace(old, new) for file, text in files.items()}


@pytest.mark.parametrize("name", sorted(path.stem for path in RECORDED.glob("*.zip")))
def test_a_bundle_from_mleaps_serializer_predicts_what_spark_did(name, tmp_path):
    frame = pd.read_parquet(RECORDED / f"{name}.parquet")
    bundle = sg.load_mleap(RECORDED / f"{name}.zip")
    assert_scores_like_spark(bundle, frame)
    sg.export_mleap(bundle, tmp_path / "again.zip", data=frame.head(3))
    assert_scores_like_spark(sg.load_mleap(tmp_path / "again.zip"), frame)


@needs_published
def test_the_airbnb_forest_gives_its_published_price_without_a_jvm():
    script = """
import json, sys, pandas, mlflow_spark_groups as sg
frame = json.load(open(sys.argv[1] + "/frame.airbnb.json"))
rows = pandas.DataFrame(frame["rows"], columns=[field["name"] for field in frame["schema"]["fields"]])
print(sg.load_mleap(sys.argv[1] + "/airbnb.model.rf.zip").predict(rows).item(), "py4j" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, PUBLISHED],
        env=os.environ | {"PATH": ""},
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["218.2767196535019", "False"], done.stderr


@needs_published
@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("demo", "demo:prediction"),
        ("min_max_scaler_tf", None),
        ("one_hot_encoder_pipeline", "col_1_label_one_hot_encoded"),
    ],
)
def test_old_bundles_agree_with_the_jvm_runtime(runtime, name, output):
    bundle = sg.load_mleap(path := PUBLISHED / f"{name}.zip")
    random = np.random.default_rng(0)
    frame = pd.DataFrame({n: list("ABCZ") if n == "col_1" else random.normal(size=4) for n in bundle.columns})
    output = output or runtime.load(path).outputSchema().fields().last().name()
    assert_same(bundle.predict(frame), np.stack(runtime.score(path, frame, output)[output]))


def test_a_folder_is_a_bundle_too(tmp_path):
    zipfile.ZipFile(RECORDED / "tree.zip").extractall(tmp_path)
    assert_scores_like_spark(sg.load_mleap(tmp_path), pd.read_parquet(RECORDED / "tree.parquet"))


def test_rows_that_the_bundle_cannot_take_are_errors(tmp_path):
    bundle = load(tmp_path, edited("tree", '"keep"', '"error"'))
    frame = pd.read_parquet(RECORDED / "tree.parquet")
    with pytest.raises(sg.GroupsError, match=r"does not take \d+ of 300 rows.*Kyiv"):
        bundle.predict(frame)
    with pytest.raises(sg.GroupsError, match="does not take 1 of 1 rows"):
        bundle.predict(frame.iloc[[1]].assign(a="text"))
    with pytest.raises(sg.GroupsError, match="column 'town'"):
        bundle.predict(frame.drop(columns="town"))


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("linear", "standard_scaler", "word_to_vector", "the op 'word_to_vector'"),
        ("linear", '"json"', '"protobuf"', "protobuf format"),
        ("linear", '"coefficients"', '"other"', "damaged .*coefficients"),
        ("linear", "{", "[" * 10**5, "nested too deeply"),
        ("tree", '"featureIndex":0', '"featureIndex":77', "feature 77"),
        ("tree", '"featureIndex":0', '"featureIndex":-1', "feature -1"),
        ("tree", '"values":[', '"values":[1.0,', "a leaf has 2 values"),
        ("forest", '"tree1"', '"tree0"', "refers twice"),
        ("forest", '"tree1"', '"../../tree1"', "has no file"),
        ("one_hot", '"int": [6', '"int": [2000000000', "more than 1,048,576 values"),
    ],
    ids=lambda value: value[:20],
)
def test_the_error_says_what_is_wrong(tmp_path, name, old, new, reason):
    with pytest.raises(sg.GroupsError, match=reason):
        load(tmp_path, edited(name, old, new))


def test_a_cut_zip_and_a_missing_file_are_named(tmp_path):
    with pytest.raises(sg.GroupsError, match="zip is damaged"):
        load(tmp_path, (RECORDED / "tree.zip").read_bytes()[:-30])
    with pytest.raises(FileNotFoundError, match=r"absent\.zip"):
        sg.load_mleap(tmp_path / "absent.zip")


def test_sizes_past_the_limit_are_refused_before_they_are_read(tmp_path):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as file:
        file.writestr("bundle.json", "{}")
        file.getinfo("bundle.json").file_size = 2**30
    with pytest.raises(sg.GroupsError, match="1,073,741,824 bytes, and the limit is 536,870,912"):
        load(tmp_path, sink.getvalue())
    os.truncate(tmp_path / "a.zip", 2**30)
    with pytest.raises(sg.GroupsError, match="larger than the limit"):
        sg.load_mleap(tmp_path / "a.zip")


@pytest.mark.parametrize(
    ("member", "start", "unit", "count", "reason"),
    [
        ("bundle.json", "[", "[],", 5_000_000, "with 'bundle.json' it has 10,000,001 JSON values and keys"),
        ("root/model.json", "", " ", 2**27 + 1, "model.json' takes 134,217,729 bytes"),
        ("tree.json", "[", "[],", 5_000_000, "a line of .*tree.json' has about 10,000,001 JSON values"),
        ("tree.json", "", "[],\n", 2**25 + 1, "tree.json' its trees have 67,108,866 JSON values and keys"),
    ],
)
def test_json_past_a_limit_is_refused_before_it_is_parsed(tmp_path, member, start, unit, count, reason):
    files = files_of("tree")
    name = next(name for name in files if name.endswith(member))
    with pytest.raises(sg.GroupsError, match=f"{reason}.*, and the limit is"):
        load(tmp_path, files | {name: start + unit * count})  # parsing would call it damaged


def test_the_limits_count_all_files_together(tmp_path, monkeypatch):
    files = files_of("forest")
    monkeypatch.setattr(
        archive,
        "MOST_ITEMS",
        max(json_items(text.encode()) for name, text in files.items() if "tree.json" not in name),
    )
    with pytest.raises(sg.GroupsError, match="with .* it has .* JSON values"):
        load(tmp_path, files)
    monkeypatch.setattr(archive, "MOST_FILES", 2)
    monkeypatch.setattr(archive, "zipfile", None)
    with pytest.raises(sg.GroupsError, match=f"it has {len(files)} files and folders, and the limit is 4"):
        load(tmp_path, (tmp_path / "a.zip").read_bytes())


def test_a_tree_read_in_pieces_is_the_same_tree(tmp_path, monkeypatch):
    frame = pd.read_parquet(RECORDED / "forest.parquet")
    expected = sg.load_mleap(RECORDED / "forest.zip").predict(frame)
    monkeypatch.setattr(archive, "_PIECE", 100)
    files = {name: text.replace("\n", "\r\n") for name, text in files_of("forest").items()}
    np.testing.assert_array_equal(load(tmp_path, files).predict(frame), expected)


def test_pipelines_nested_past_the_limit_are_refused(tmp_path):
    pipeline = json.dumps({"op": "pipeline", "attributes": {"nodes": {"type": "list", "string": ["p"]}}})
    files = {"bundle.json": '{"format": "json"}'}
    for depth in range(40):
        files |= {f"root{'/p.node' * depth}/model.json": pipeline, f"root{'/p.node' * depth}/node.json": "{}"}
    with pytest.raises(sg.GroupsError, match="more than 32 deep"):
        load(tmp_path, files)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=150)
@given(st.data())
def test_any_one_wrong_value_gives_an_answer_or_our_error(tmp_path_factory, data):
    name = data.draw(
        st.sampled_from(["one_hot", "softmax", "forest_classifier", "forest", "boosted_classifier"])
    )
    files = files_of(name)
    file = data.draw(st.sampled_from(sorted(files)))
    parsed = (
        [json.loads(line) for line in files[file].splitlines()]
        if "tree.json" in file
        else [json.loads(files[file])]
    )
    holder, key = data.draw(st.sampled_from(list(places(parsed))))
    holder[key] = data.draw(st.sampled_from([None, -1, 0, 2**40, 0.5, "x", [], [[1, 2]], {}, True]))
    files[file] = "\n".join(map(json.dumps, parsed))
    frame = pd.read_parquet(RECORDED / f"{name}.parquet").head(5)
    try:
        predicted = load(tmp_path_factory.getbasetemp(), files).predict(frame)
    except sg.GroupsError:
        return
    assert len(predicted) == len(frame)
