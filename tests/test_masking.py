"""Parameters that are named like secrets stay out of what people read."""

from pathlib import Path

import mlflow
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import mlflow_spark_groups as sg
from mlflow_spark_groups import masking
from tests.support.data import sales

pytestmark = pytest.mark.core
SECRET = ["token", "api_token", "remote__apiKey", "X-Api-Key", "db_password", "client_secret", "credentials"]
HARMLESS = ["tokenizer", "token_pattern", "max_tokens", "pad_token", "key", "passthrough", "author"]


class Remote(Ridge):
    def __init__(self, api_token=None, options=None):
        super().__init__()
        self.api_token, self.options = api_token, options


def test_names_decide_at_any_depth():
    given = dict.fromkeys(SECRET + HARMLESS, "value")
    expected = given | dict.fromkeys(SECRET, "***")
    assert masking.mask({"steps": [given], **given}) == {"steps": [expected], **expected}
    assert masking.mask({"url": "postgres://ann:pw@host/db"}) == {"url": "postgres://ann:***@host/db"}


def test_a_job_shows_no_secret_but_its_models_keep_theirs(experiment, tmp_path):
    secret = "hunter2" * 200
    estimator = make_pipeline(FunctionTransformer(), Remote(secret, {"headers": {"password": secret}}))
    info = sg.train(sales(2), estimator, group_by="store", target="sales", params={"db_password": secret})
    params = mlflow.get_logged_model(info.model_id).params
    assert "api_token='***'" in params["estimator"] and "hunter2" not in str(params)
    pages = [*Path(tmp_path).rglob("manifest.json"), *Path(tmp_path).rglob("report.html")]
    assert len(pages) >= 2 and not any("hunter2" in page.read_text() for page in pages)
    assert estimator[-1].api_token == sg.load_model(info.model_uri)[0][-1].api_token == secret
