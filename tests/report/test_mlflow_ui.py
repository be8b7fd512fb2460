"""The report inside the real MLflow UI."""

import re

import mlflow
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from sklearn.linear_model import Ridge

import mlflow_spark_groups as sg


@pytest.fixture
def link(mlflow_server, tracking_uri, capsys):
    rng = np.random.default_rng(0)
    sales = pd.DataFrame(
        {"store": np.repeat(["007", *(f"<b>s{i:02}" for i in range(39))], 20), "price": rng.random(800)}
    )
    sales["units"] = (sales["price"] + rng.random(800)).mask(sales["store"] == "<b>s13")
    mlflow.set_tracking_uri(mlflow_server)
    mlflow.set_experiment("report")
    with pytest.warns(sg.GroupsWarning, match="1 of 40 groups failed"):
        sg.train(sales, Ridge(), group_by="store", target="units", test_size=0.25)
    (url,) = re.findall(r"View report.html of .* at: (.*)", capsys.readouterr().out)
    yield url
    mlflow.set_tracking_uri(tracking_uri)


def test_the_printed_link_leads_a_fresh_browser_to_the_report(browser, link):
    page = browser.new_page(viewport={"width": 1280, "height": 1000})
    page.set_default_timeout(120_000)
    page.goto(link)

    page.get_by_text("report.html").click()
    report = page.frame_locator("iframe[sandbox='allow-scripts']")
    report.locator("#groups tbody tr").first.wait_for()
    expect(report.locator("#counts")).to_contain_text("40 groups39 ok0 rejected1 failed")
    report.get_by_role("searchbox").fill("no row has")
    expect(report.locator("#groups td.key")).to_have_text(["<b>s13"])

    page.get_by_text("groups.csv").click()
    page.get_by_text("store=007", exact=True).wait_for()
