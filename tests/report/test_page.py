"""The page in a real browser."""

import numpy as np
import pytest
from playwright.sync_api import expect

from mlflow_spark_groups.report import render
from tests.report.tables import groups_table


@pytest.fixture
def show(browser):
    page = browser.new_page(viewport={"width": 500, "height": 800})  # the UI's frame in a window of 1,280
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
    return page.locator(f"#groups tr:not(.cause) td:nth-child({number})").all_text_contents()


def test_search_filter_sort_and_paging(show):
    table = groups_table(120, status=["ok"] * 118 + ["failed"] * 2, error=[None] * 119 + ["Singular matrix"])
    page = show(table, ["store"])
    page.get_by_role("button", name="store").click()
    assert column(page, 1) == [str(key) for key in range(25)]
    page.click("#next")
    assert (column(page, 1)[0], page.inner_text("#found")) == ("25", "26 to 50 of 120")

    page.select_option("#status", label="failed")
    assert column(page, 1) == ["118", "119"]
    page.fill("#search", "MATRIX singular")
    assert column(page, 1) == ["119"]
    page.fill("#search", "nothing like it")
    assert page.inner_text("#found") == "No listed group matches"


def test_the_worst_groups_of_some_size_and_fallbacks_on_request(show):
    table = groups_table(120, level=np.array([0] + [1] * 119, "int8"))
    rows, r2, rmse = (table[name].to_numpy()[1:] for name in ("rows", "metric:r2", "metric:rmse"))
    page = show(table, ["store"])
    assert column(page, 1) == [str(key + 1) for key in np.argsort(-rows * rmse**2)[:25]]
    page.fill("#least", "100")
    for name, loss in (("r2", -r2), ("rmse", rmse)):
        page.get_by_role("button", name=name).click()
        assert column(page, 1)[:5] == [str(key + 1) for key in np.argsort(-loss) if rows[key] >= 100][:5]

    page.fill("#least", "")
    page.fill("#search", "(any)")
    assert page.inner_text("#found") == "No listed group matches; the filters hide 1"
    page.check("#fallbacks")
    assert column(page, 1) == ["(any)"]
    assert "Level 0 is one global model" in page.inner_text("#levels")


def test_keys_are_found_as_printed_exactly_and_without_accents(show):
    keys = [("YV", "N927LR"), ("YV", "N927LRX"), ("Zürich", "7"), ("Łódź", "17"), ("a/b", None)]
    page = show(groups_table(5, 2, key0=[k[0] for k in keys], key1=[k[1] for k in keys]), ["carrier", "tail"])
    for query, expected in {
        "YV / N927LR": ["N927LR"],
        "YV\tN927LR ": ["N927LR"],
        "('YV', 'N927LR')": ["N927LR"],
        "carrier='a/b', tail=None": ["(null)"],
        "a/b / (null)": ["(null)"],
        "yv / n92": ["N927LR", "N927LRX"],
        "zurich": ["7"],
        "LODZ": ["17"],
        "7": ["7"],
    }.items():
        page.fill("#search", query)
        assert sorted(column(page, 2)) == expected, query
    page.get_by_role("button", name="Show 3 more").click()
    assert (column(page, 2)[0], len(column(page, 2))) == ("7", 4)


def test_a_kept_groups_cause_is_in_view_and_opens(show):
    error = "The refit failed. " + "Words " * 90 + "the real cause"
    wide = {f"a_long_metric_{i}": [0.1, 0.2] for i in range(12)}
    page = show(
        groups_table(2, origin=["fitted", "kept"], error=[None, error], traceback=[None, "line 3"], **wide),
        ["k"],
    )
    page.select_option("#status", label="kept")
    assert (column(page, 1), column(page, 2)) == (["1"], ["kept"])
    for cause in page.locator("summary").all():
        closed = cause.bounding_box()
        cause.click()
        opened = cause.bounding_box()
        assert opened["height"] > 2 * closed["height"]
        assert 0 <= opened["x"] < opened["x"] + opened["width"] <= 500
        assert cause.inner_text() == error
    expect(page.get_by_text("line 3")).to_be_visible()


def test_users_text_stays_text(show):
    markup = "</script></svg><img id=\"made\" src='x'>$data &amp; Zürich"
    texts = [markup, markup + "!"]
    table = groups_table(
        2, key0=texts, error=texts, traceback=texts, candidate=texts, params=texts, not_compiled=texts
    )
    table = table.rename_columns({"metric:r2": f"metric:{markup}"})
    page = show(table, [markup], {markup: markup})
    assert page.locator("#made").count() == 0
    assert page.inner_text("h1") == f"Models by {markup}"
    assert page.inner_text("dd") == markup
    assert sorted(column(page, 1)) == texts
