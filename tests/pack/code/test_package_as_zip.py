"""The package works when it is imported from a zip, as ``spark-submit --py-files`` supplies it."""

import bz2
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from mlflow_spark_groups import bootstrap
from tests.support.data import assert_close, fit_each, predict_each, sales

JOB = """
import sys
import numpy as np, pandas as pd
from sklearn.tree import DecisionTreeRegressor
import mlflow_spark_groups as sg
from mlflow_spark_groups.engines.spark import shipping

assert sg.__file__.startswith(sys.argv[1]), sg.__file__
df = pd.read_parquet("sales.parquet")
models = {key: DecisionTreeRegressor(random_state=0).fit(rows[["price", "promo"]], rows.sales)
          for key, rows in df.groupby("store")}
sg.save_model(models, "pack", group_by="store")
np.save("predictions", sg.load_model("pack").predict(df))
shipping.ship(iter)  # as for a Spark task, which carries the package
"""


def test_a_pack_is_saved_and_scored(tmp_path):
    package, df = Path(bootstrap.__file__).parent, sales()
    df.to_parquet(tmp_path / "sales.parquet")
    zipped = shutil.make_archive(tmp_path / "dependencies", "zip", package.parent, package.name)
    # Numba has a special case for names that end in .zip, and none for the eggs that Spark also takes.
    archive = str(Path(zipped).rename(tmp_path / "dependencies.egg"))
    environment = os.environ | {"PYTHONPATH": archive, "TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", JOB, archive], cwd=tmp_path, env=environment, check=True)

    expected = predict_each(fit_each(df, DecisionTreeRegressor(random_state=0)), df)
    assert_close(np.load(tmp_path / "predictions.npy"), expected)
    with bz2.open(tmp_path / "pack" / bootstrap.PACKAGE_ARCHIVE) as file, zipfile.ZipFile(file) as shipped:
        assert shipped.read(f"{package.name}/bootstrap.py") == Path(bootstrap.__file__).read_bytes()
