"""Makes entries with the node records of scikit-learn 1.10: ``python -m tests.packs.make_wide_nodes``.

The kept packs come from an earlier release, which has other records. Run this once, under 1.10.
"""

import json
from pathlib import Path

import pyarrow.parquet as pq
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from mlflow_spark_groups.frameworks import entries
from tests.packs import arrays
from tests.packs.make import DATA, FEATURES

FOLDER = Path(__file__).with_name("wide_nodes")


def main():
    FOLDER.mkdir()
    models = [
        RandomForestRegressor(2, max_leaf_nodes=6).fit(DATA[FEATURES], DATA.sales),
        RandomForestClassifier(2, max_depth=3).fit(DATA[FEATURES], DATA.sales > DATA.sales.median()),
    ]
    table = entries.to_table([entries.encode(model, FEATURES, set()) for model in models])
    pq.write_table(table, FOLDER / "entries.parquet", compression="zstd")
    (FOLDER / "recorded.json").write_text(json.dumps(arrays.record(models), indent=0) + "\n")


if __name__ == "__main__":
    main()
