"""Adapters are found by their files' names."""

import pickle
import sys

import pandas as pd
import pytest

from mlflow_spark_groups import frameworks
from mlflow_spark_groups.errors import DamagedPackError
from mlflow_spark_groups.mleap.bundle import Bundle
from tests.support.data import saved

pytestmark = pytest.mark.core
ADAPTER = """
from mlflow_spark_groups.frameworks.base import Framework

class Fractions(Framework):
    kind = "fractions"
    default_method = "__float__"

    def predict(self, model, rows, method, settings):
        return rows.price * getattr(model, method)()

FRAMEWORK = Fractions()
"""


@pytest.fixture
def new_adapter(tmp_path, monkeypatch):
    (tmp_path / "fractions.py").write_text(ADAPTER)
    monkeypatch.setattr(frameworks, "__path__", [*frameworks.__path__, str(tmp_path)])
    frameworks._of_class.cache_clear()
    yield
    sys.modules.pop(f"{frameworks.__name__}.fractions", None)
    frameworks._of_class.cache_clear()
    frameworks.named.cache_clear()


@pytest.mark.usefixtures("new_adapter")
def test_one_new_file_adds_a_library(tmp_path):
    from fractions import Fraction

    model = saved({1: Fraction(1, 4)}, tmp_path / "pack", features=["price"])
    assert list(model.predict(pd.DataFrame({"store": [1], "price": [6.0]}))) == [1.5]


@pytest.mark.parametrize("kind", ["base", "entries", "os", "sklearn.trees", "..errors", "pyspark", ""])
def test_a_kind_names_only_an_adapter(kind):
    with pytest.raises(DamagedPackError, match="unknown kind"):
        frameworks.named(kind)


@pytest.mark.parametrize("module", ["base", "mleap.sklearn", "sparkml", "mlflow_spark_groups.api"])
def test_a_class_from_a_module_of_a_like_name_is_pickled(module):
    assert frameworks.of(type("Model", (), {"__module__": module})()).kind == "pickle"


def test_the_first_releases_name_for_a_bundle_still_unpickles():
    assert pickle.loads(b"cmlflow_spark_groups.frameworks.mleap.bundle\nBundle\n.") is Bundle
