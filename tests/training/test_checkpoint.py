"""``checkpoint=``: an interrupted job and its rerun give what one run does."""

from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

from mlflow_spark_groups.errors import TrainingError
from mlflow_spark_groups.training import encoder
from tests.support.data import assert_close, sales, to_spark, trained

pytestmark = pytest.mark.usefixtures("experiment")


class Watched(Ridge):
    """Notes each fit in ``folder``. While a file there says so, fits after the first few stop."""

    def __init__(self, folder=None, alpha=1.0):
        super().__init__(alpha)
        self.folder = folder

    def fit(self, X, y):
        log, stop = Path(self.folder, "fits"), Path(self.folder, "stop")
        if stop.exists() and log.stat().st_size >= int((orders := stop.read_text().split())[0]):
            raise {"interrupt": KeyboardInterrupt, "fail": OSError}[orders[1]]
        with log.open("a") as file:
            file.write(".")
        return super().fit(X, y)


def break_off(df, folder, after, how="fail", **options):
    """Gives the number of fits that ended well."""
    (folder / "fits").write_text("")
    (folder / "stop").write_text(f"{after} {how}")
    with pytest.raises((TrainingError, KeyboardInterrupt)):
        trained(df, Watched(str(folder)), **{"checkpoint": folder / "saved", "max_failed": 0} | options)
    (folder / "stop").unlink()
    return (folder / "fits").stat().st_size


def finish(df, folder, alpha=1.0, **options):
    """The model, and the number of fits that it took."""
    (folder / "fits").write_text("")
    model = trained(df, Watched(str(folder), alpha), **{"checkpoint": folder / "saved"} | options)
    return model, (folder / "fits").stat().st_size


def assert_same_pack(one, other, rows):
    assert_close(one.predict(rows), other.predict(rows))
    pd.testing.assert_frame_equal(one.groups, other.groups)
    pd.testing.assert_frame_equal(one.fallbacks, other.fallbacks)


@pytest.mark.parametrize("on_spark", [False, True])
@pytest.mark.core
def test_a_rerun_fits_what_failed_or_changed(spark, tmp_path, on_spark):
    rows, options = sales(20), {"test_size": 0.2, "fallback": True}
    given = (lambda df: to_spark(spark, df, tmp_path)) if on_spark else (lambda df: df)
    done = break_off(given(rows), tmp_path, 15, **options)
    (tmp_path / "saved" / "notes.txt").write_text("mine")
    model, fits = finish(given(rows), tmp_path, **options)
    assert fits == 20 - done + 1
    assert_same_pack(model, finish(given(rows), tmp_path, checkpoint=None, **options)[0], rows)
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["notes.txt"]
    assert type(model[0]).__name__ == "Watched"


def test_ctrl_c_keeps_the_finished_groups_on_a_bucket(tmp_path, s3_bucket):
    rows, place = sales(12), f"s3://{s3_bucket}/saved"
    break_off(rows, tmp_path, 10, "interrupt", checkpoint=place)
    model, fits = finish(rows, tmp_path, checkpoint=place)
    assert 2 <= fits < 12
    assert_same_pack(model, finish(rows, tmp_path, checkpoint=place)[0], rows)


def test_other_rows_keys_or_settings_are_fitted_again(tmp_path):
    rows = sales(10)
    for changed, options in (
        (rows.assign(sales=rows.sales + 1), {}),
        (rows.assign(store=(rows.store + 1) % 10), {}),
        (rows, {"alpha": 5.0}),
    ):
        break_off(rows, tmp_path, 9)
        model, fits = finish(changed, tmp_path, **options)
        assert fits == 10
        assert_same_pack(model, finish(changed, tmp_path, checkpoint=None, **options)[0], changed)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data.replace(b"ok", b"no"), lambda _: b""]
)
def test_a_damaged_file_is_passed_over(tmp_path, damage):
    break_off(rows := sales(10), tmp_path, 9)
    (file,) = (tmp_path / "saved").rglob("*.arrow")
    file.write_bytes(damage(file.read_bytes()) + b" ")
    assert finish(rows, tmp_path)[1] == 10


def test_a_class_of_a_group_that_has_changed_is_forgotten(tmp_path):
    rows = sales(4).assign(sales=lambda df: (df.price > df.price.median()).astype(int))
    first = rows.assign(sales=rows.sales.where(rows.store != 0, rows.sales + 1).where(rows.store != 1, 0))
    with pytest.raises(TrainingError):
        trained(first, LogisticRegression(), checkpoint=tmp_path)
    assert list(trained(rows, LogisticRegression(), checkpoint=tmp_path).classes_) == [0, 1]


def test_a_withdrawn_shortcut_stays_withdrawn(tmp_path):
    rows = sales(6)
    broken = rows.assign(price=rows.price.where(rows.store != 2))
    with mock.patch.object(encoder, "disagreement", return_value="it differs"), pytest.raises(TrainingError):
        trained(broken, Ridge(), checkpoint=tmp_path)
    assert trained(rows, Ridge(), checkpoint=tmp_path).groups.not_compiled.notna().all()


def test_with_a_base(tmp_path):
    rows = sales(10)
    base, _ = finish(rows, tmp_path)
    changed = rows.assign(sales=rows.sales + (rows.store < 6))
    break_off(changed, tmp_path, 4, base=base)
    model, fits = finish(changed, tmp_path, base=base)
    assert fits == 2
    assert_same_pack(model, finish(changed, tmp_path, base=base, checkpoint=None)[0], changed)
