"""The page in a real browser."""

import numpy as np
import pytest
from playwright.sync_api import expect

from mlflow_spark_groups.report import render
from tests.report.tables import groups_table


@pytest.fixture
def show(browser):
    page = browser.new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(error))

    def show(table, keys, facts=None):
        page.set_content(render(table, keys, facts or {})["report.html"].decode())
        expect(page.locator("#found")).not_to_be_empty()
        return page

    yield show
    page.close()
    assert not errors


def column(page, number):
    return page.locator(f"#groups td:nth-child({number})").all_text_contents()


def test_search_filter_sort_and_paging(show):
    table = groups_table(120, status=["ok"] * 118 + ["failed"] * 2, error=[None] * 119 + ["Singular matrix"])
    page = show(table, ["store"])
    assert column(page, 1) == [str(key) for key in range(25)]
    page.click("#next")
    assert (column(page, 1)[0], page.inner_text("#found")) == ("25", "26 to 50 of 120")

    page.get_by_role("button", name="rmse").click()
    page.get_by_role("button", name="rmse").click()
    assert column(page, 1)[:3] == [str(key) for key in np.argsort(table["metric:rmse"].to_numpy())[::-1][:3]]
    page.get_by_role("button", name="store").click()
    assert column(page, 1)[9:11] == ["9", "10"]

    page.select_option("#status", "failed")
    assert column(page, 1) == ["118", "119"]
    page.fill("#search", "MATRIX singular")
    assert column(page, 1) == ["119"]
    page.fill("#search", "nothing like it")
    assert page.inner_text("#found") == "No listed group matches"


def test_users_text_stays_text(show):
    markup = "</script></svg><img id=\"made\" src='x'>$data &amp; Zürich"
    texts = [markup, markup + "!"]
    table = groups_table(2, key0=texts, error=texts, candidate=texts, params=texts, not_compiled=texts)
    table = table.rename_columns({"metric:r2": f"metric:{markup}"})
    page = show(table, [markup], {markup: markup})
    assert page.locator("#made").count() == 0
    assert page.inner_text("h1") == f"Models by {markup}"
    assert page.inner_text("dd") == markup
    assert column(page, 1) == texts
