"""A pack is whole, lazy and self-contained, or it does not load."""

import itertools
import json
import pickle
import shutil
from dataclasses import asdict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestRegressor
from sklearn.svm import SVR

import mlflow_spark_groups as sg
from mlflow_spark_groups.frameworks import entries
from mlflow_spark_groups.pack import cache, manifest, reader, shards
from mlflow_spark_groups.pack.manifest import MANIFEST, File, digest
from mlflow_spark_groups.storage.store import Store
from tests.support.data import assert_close, fit_each, predict_each, sales, saved

pytestmark = pytest.mark.core
DATA = sales()
MODELS = fit_each(DATA, RandomForestRegressor(3, random_state=0)) | {5: fit_each(DATA, SVR())[5]}


class Ballast:
    def __init__(self, seed, size):
        self.seed, self.weight = seed, np.random.default_rng(seed).bytes(size)

    def predict(self, rows):
        return np.full(len(rows), float(self.seed))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    saved(MODELS, path := tmp_path_factory.mktemp("original"))
    return path


@pytest.fixture
def pack(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def shard_of(pack):
    return next(pack.glob("shards/*.parquet"))


def rewrite_manifest(pack, change):
    manifest = json.loads((pack / "manifest.json").read_text())
    model = yaml.safe_load((pack / "MLmodel").read_text())
    change(manifest)
    (pack / "manifest.json").write_text(json.dumps(manifest))
    model["flavors"][sg.FLAVOR_NAME]["manifest_checksum"] = digest((pack / "manifest.json").read_bytes())
    (pack / "MLmodel").write_text(yaml.safe_dump(model))


def test_a_copy_loads_and_its_shards_open_in_any_tool(pack):
    assert_close(sg.load_model(pack).predict(DATA), predict_each(MODELS, DATA))
    assert sg.verify(pack).ok
    table = pq.read_table(shard_of(pack))
    index = pd.read_parquet(pack / "groups.parquet").set_index("key0")
    assert pickle.loads(table["model"][index.entry[5]].as_py()).n_support_ == MODELS[5].n_support_


@given(sizes=st.lists(st.integers(0, 500_000), min_size=1, max_size=8), cuts=st.lists(st.integers(0, 8)))
def test_entries_come_back_in_order_from_capped_shards(sizes, cuts):
    table = entries.to_table(
        [entries.Entry("pickle", None, (), Ballast(i, size).weight) for i, size in enumerate(sizes)]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_SPARK_GROUPS_SHARD_MB", "1")
        writer = shards.ShardWriter((written := {}).__setitem__)
    for start, end in itertools.pairwise(sorted({0, *cuts, 8})):
        writer.add(table[start:end])
    writer.end_shard()
    files = [pq.ParquetFile(pa.BufferReader(data)) for data in written.values()]
    assert pa.concat_tables(file.read(table.column_names) for file in files).to_pylist() == table.to_pylist()
    assert [[f.metadata.row_group(i).num_rows for i in range(f.num_row_groups)] for f in files] == [
        s.blocks for s in writer.shards
    ]
    assert all(len(data) < 2**20 + shards.BLOCK + max(sizes) for data in written.values())


@given(
    name=st.sampled_from(["shards/*.parquet", "groups.parquet", "manifest.json"]),
    place=st.floats(0, 0.9999),
    bit=st.integers(0, 7),
)
def test_any_flipped_bit_is_reported_by_name(original, tmp_path_factory, name, place, bit):
    pack = shutil.copytree(original, tmp_path_factory.mktemp("flipped") / "pack")
    sg.load_model(pack).predict(DATA)  # what is cached must not hide the damage
    file = next(pack.glob(name))
    data = bytearray(file.read_bytes())
    data[int(place * len(data))] ^= 1 << bit
    file.write_bytes(data)
    with pytest.raises(sg.GroupsError, match=f"{file.name}|format version"):
        sg.load_model(pack).predict(DATA)
    if name != "manifest.json":
        assert list(sg.verify(pack).damaged) == [file.relative_to(pack).as_posix()]


@pytest.mark.parametrize(
    ("harm", "reason"),
    [(lambda p: p.unlink(), "is missing"), (lambda p: p.write_bytes(b"PAR1"), "has 4 bytes")],
)
def test_a_missing_or_short_shard_stops_the_load(pack, harm, reason):
    harm(shard := shard_of(pack))
    with pytest.raises(sg.GroupsError, match=f"{shard.name} .* {reason}.*Restore"):
        sg.load_model(pack)
    assert reason in sg.verify(pack).damaged[f"shards/{shard.name}"]


@pytest.mark.parametrize(
    "name", ["../other/shards/x.parquet", "/etc/passwd", "s3://bucket/x", "shards/../MLmodel"]
)
def test_a_manifest_cannot_point_outside_its_pack(pack, name):
    rewrite_manifest(pack, lambda manifest: manifest["shards"][0].update(name=name))
    with pytest.raises(sg.GroupsError, match="cannot be a file of a pack"):
        sg.load_model(pack)


def test_a_manifest_is_measured_and_checked_before_it_is_parsed(pack, monkeypatch):
    monkeypatch.setattr(manifest, "MOST_ITEMS", 1000)
    rewrite_manifest(pack, lambda found: found.update(padding=[[]] * 1000))
    monkeypatch.setattr(manifest, "json", None)  # parsing would raise another error
    with pytest.raises(sg.GroupsError, match=r"manifest.json .* 2,\d+ JSON values and keys.* limit is 1,000"):
        sg.load_model(pack)
    (pack / MANIFEST).write_bytes(b"[" + b"[]," * 1000 + b"[]]")
    with pytest.raises(sg.GroupsError, match="manifest.json .* does not match the checksum"):
        sg.load_model(pack)
    for module in (manifest, reader):
        monkeypatch.setattr(module, "LONGEST_MANIFEST", 2000)
    with pytest.raises(sg.GroupsError, match="manifest.json .* larger than the limit of 2,000 bytes"):
        sg.load_model(pack)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda found: found["files"][0].update(size=10**15), "1,000,000,000,000,000 bytes and 1 checksums"),
        (lambda found: found["counts"].update(ok=200_000_000), "200,000,000 groups .* limit is 50,000,000"),
        (lambda found: found["shards"][0]["blocks"].append(1), "has other blocks than the manifest says"),
    ],
)
def test_sizes_in_a_manifest_are_not_taken_on_trust(pack, change, reason):
    rewrite_manifest(pack, change)
    with pytest.raises(sg.GroupsError, match=reason):
        sg.load_model(pack).predict(DATA)


def test_a_huge_mlmodel_is_refused_unparsed(pack):
    with (pack / "MLmodel").open("a") as file:
        file.write("#" * (16 << 20))
    with pytest.raises(sg.GroupsError, match="is over 16 MiB"):
        sg.load_model(pack)


def rewrite_groups(pack, change):
    path = pack / "groups.parquet"
    pq.write_table(change(pq.read_table(path)), path)
    listed = asdict(File.of(path.name, path.read_bytes()))
    rewrite_manifest(pack, lambda found: found["files"][0].update(listed))


def test_a_groups_table_with_other_rows_is_refused_by_its_footer(pack, monkeypatch):
    rewrite_groups(pack, lambda table: table.take(np.zeros(100_000, int)))
    monkeypatch.delattr(pq, "ParquetFile")
    with pytest.raises(sg.GroupsError, match=f"100,000 rows where the manifest says {len(MODELS)}"):
        sg.load_model(pack).predict(DATA)


def test_a_groups_table_is_measured_with_its_repeated_texts(pack, monkeypatch):
    long = pa.repeat("x" * 500_000, len(MODELS))
    rewrite_groups(pack, lambda table: table.drop_columns("error").append_column("error", long))
    monkeypatch.setenv("MLFLOW_SPARK_GROUPS_TABLE_MB", "1")
    opened = reader.Pack.open(Store(pack), digest((pack / MANIFEST).read_bytes()))
    assert len(opened.groups(["key0", "status"])) == len(MODELS)
    with pytest.raises(sg.GroupsError, match=r"groups.parquet .* \d+ MB in memory.* 1 MB.*TABLE_MB"):
        opened.groups()


def test_a_pack_that_would_not_open_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "MOST_GROUPS", 2)
    with pytest.raises(sg.GroupsError, match="limit is 2. Divide the groups"):
        saved(MODELS, tmp_path / "pack")
    assert not (tmp_path / "pack" / "MLmodel").exists()


def test_a_newer_format_says_to_upgrade(pack):
    rewrite_manifest(pack, lambda manifest: manifest.update(format=3))
    with pytest.raises(sg.GroupsError, match="format version 3.*Upgrade"):
        sg.load_model(pack)


def test_unknown_fields_are_ignored_and_missing_or_required_ones_are_named(pack):
    def grow(manifest):
        for part in (manifest, manifest["spec"], manifest["spec"]["keys"][0], manifest["shards"][0]):
            part["added_later"] = 1
        del manifest["spec"]["on_unknown"]

    rewrite_manifest(pack, grow)
    assert_close(sg.load_model(pack).predict(DATA), predict_each(MODELS, DATA))
    rewrite_manifest(pack, lambda manifest: manifest["spec"].pop("features"))
    with pytest.raises(sg.GroupsError, match="spec lacks the required features"):
        sg.load_model(pack)
    rewrite_manifest(pack, lambda manifest: manifest.update(requires=["pooling"]))
    with pytest.raises(sg.GroupsError, match="requires .*pooling.*Upgrade"):
        sg.load_model(pack)


def test_each_shard_has_its_records_beside_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_SPARK_GROUPS_SHARD_MB", "1")
    packed = saved({key: Ballast(key, 400_000) for key in range(8)}, tmp_path / "packed", features=["price"])
    for folder in (tmp_path / "packed", tmp_path / "copy"):
        if not folder.exists():
            saved(packed, folder)
        found = {}
        for shard in folder.glob("shards/*.parquet"):
            models = pq.read_table(shard)["model"]
            for record in pq.read_table(shard.with_suffix(".records")).to_pylist():
                found[record["key0"]] = (
                    Ballast(record["key0"], 400_000).weight in models[record["entry"]].as_py()
                )
        assert found == dict.fromkeys(range(8), True) and len(list(folder.glob("shards/*.records"))) == 3


def test_a_stray_shard_is_reported_and_never_read(pack):
    (pack / "shards" / f"{'0' * 32}.parquet").write_bytes(b"late")
    assert_close(sg.load_model(pack).predict(DATA), predict_each(MODELS, DATA))
    assert sg.verify(pack).ok and sg.verify(pack).strays == [f"shards/{'0' * 32}.parquet"]


def test_a_folder_that_is_not_empty_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(sg.GroupsError, match="not an empty folder"):
        saved(MODELS, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_one_key_reads_one_block_and_a_machine_downloads_it_once(s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_SPARK_GROUPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("MLFLOW_SPARK_GROUPS_CACHE_MB", "8")
    monkeypatch.setattr(cache, "disk", type(cache.disk)())
    saved(((i, Ballast(i, 200_000)) for i in range(100)), tmp_path / "pack", features=["x"])
    Store(uri := f"s3://{s3_bucket}/pack").put_folder(tmp_path / "pack")
    fetched, read = [], Store.read
    monkeypatch.setattr(
        Store,
        "read",
        lambda self, name, *span: (
            fetched.append(span[1] * (name not in (MANIFEST, "MLmodel"))) or read(self, name, *span)
        ),
    )

    def in_a_new_process():
        monkeypatch.setattr(cache, "memory", type(cache.memory)())
        fetched.clear()
        assert sg.load_model(uri)[42].seed == 42
        return sum(fetched)

    assert 0 < in_a_new_process() < 2_000_000
    assert in_a_new_process() == 0
    for chunk in (tmp_path / "cache" / "pack-chunks").iterdir():
        chunk.write_bytes(b"rot")
    assert in_a_new_process() > 0
    assert [own.seed for own in sg.load_model(uri).values()] == list(range(100))
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*")) <= 8 << 20
