"""A customer's question, an outage and a long list in Chromium, by keyboard alone and at two widths."""

import contextlib
import re

import pytest
from celery import chain

from celery_workhorse.db.database import Database
from celery_workhorse.embedded.server import Server
from tests.dashboard.serving import serve
from tests.dashboard.test_browser import Browser, driver  # noqa: F401 (a fixture)
from tests.support import wait_until
from tests.support.operating import copy_messages, dead_letter, pretend_worker
from tests.support.site import Site
from tests.system.tags.tasks import MODULE

pytestmark = pytest.mark.browser

# What the Tab key stops at, in the order of the page.
CONTROLS = """
return [...document.querySelectorAll("a[href], button, input, select, summary, [tabindex='0']")]
    .filter((one) => one.checkVisibility({visibilityProperty: true}) && (one.type != "radio" || one.checked));
"""

FOCUS = """
const one = document.activeElement, box = one.getClientRects()[0];
const y = Math.max(1, box.top + Math.min(box.height, 20) / 2);
const top = document.elementFromPoint(box.left + box.width / 2, y);
return [one, getComputedStyle(one).outlineStyle != "none", one.contains(top)];
"""


@contextlib.contextmanager
def browsing(site, driver, width):  # noqa: F811
    screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    # Or the window would lose the focus once Tab has left a page.
    driver.execute_cdp_cmd("Emulation.setFocusEmulationEnabled", {"enabled": True})
    yield Browser(driver, f"http://127.0.0.1:{serve(site).port}/", width)
    driver.get("about:blank")
    driver.get_log("browser")


@pytest.fixture(params=[1280, 375], ids=["desktop", "phone"])
def browser(request, site, driver):  # noqa: F811
    with browsing(site, driver, request.param) as browser:
        yield browser


def enter(browser, selector, *keys):
    browser.tab_to(selector)
    browser.leave(lambda: browser.keys(*keys, "ENTER"))


def walk(browser, name):
    """Tab goes through every control in order, and out of the page. Each has a name and shows its focus."""
    browser.review(name)
    run = browser.driver.execute_script
    controls = run(CONTROLS)
    run("arguments[0].focus()", controls[0])
    for control in controls:
        assert run(FOCUS) == [control, True, True], control.get_attribute("outerHTML")
        assert control.accessible_name.strip(), control.get_attribute("outerHTML")
        browser.keys("TAB")
    assert browser.has_focus("body, .skip")


@pytest.fixture
def order(site):
    site.worker(MODULE, "--pool=solo")
    tasks, tags = site.app(MODULE).tasks, {"order_id": 4711}
    failing = tasks["fail"].si("ann", "stock").on_error(tasks["alert"].s())
    last = chain(tasks["charge"].s("ann", order_id=4711), failing, tasks["step"].s()).delay()
    tasks["flaky"].apply_async(["ann", "mail"], {"countdown": 3600}, tags=tags)
    tasks["charge"].delay("bob", order_id=4712)
    wait_until(lambda: site.count("attempt") == 5)
    return last.parent


def test_what_happened_to_an_order_is_found_by_keyboard_alone(site, browser, order):
    browser.open("/")
    enter(browser, "[role=search] input", "4711")
    assert sorted(browser.text("#rows .badge").split()) == [
        "failed",
        "failed",
        "retrying",
        "succeeded",
        "succeeded",
    ]
    assert "bob" not in browser.text()
    walk(browser, "order")

    enter(browser, f"#rows a[href$='{order.id}']")
    assert "no stock" in browser.text("#error")
    assert re.fullmatch(r"on failure\s+alert\s+succeeded", browser.text(".errbacks"))
    walk(browser, "order-task")

    enter(browser, "a[href*=discard]")
    assert order.id in browser.text("#named")
    walk(browser, "order-discard")
    enter(browser, "button.danger")
    assert browser.has_focus(".notice")
    assert "(dashboard)" in browser.text("#actions")
    browser.review("order-discarded")
    wait_until(lambda: not browser.find(".notice"), 60)

    enter(browser, "nav a[href$=audit]")
    walk(browser, "audit")
    pretend_worker(site, "pod-7", ["celery"], {}, seconds=-60)
    for path in ("", "workers", "dead"):
        browser.open(path)
        walk(browser, f"keyboard-{path}")


def test_a_customer_is_erased_by_keyboard_alone(site, browser, order):
    browser.open("/")
    enter(browser, "[role=search] input", "ann")
    enter(browser, "a[href*=erase]")
    assert order.id in browser.text("#named")
    walk(browser, "erase")
    enter(browser, "button.danger")
    assert "Nothing is left under customer=ann." in browser.text("#erased")
    walk(browser, "erased")
    enter(browser, "[role=search] input", "order_id=4711")
    assert "No task matches." in browser.text()
    assert browser.driver.execute_script("return JSON.stringify(sessionStorage)").count("ann") == 0
    assert site.query("SELECT tags FROM workhorse.attempt") == [(["customer=bob", "order_id=4712"],)]


def test_a_long_value_folds_and_opens_by_keyboard(site, browser):
    result = site.app(MODULE).tasks["charge"].delay(customer="ann", note="word " * 20_000)
    browser.open(f"/tasks/{result.id}")
    height = "return document.documentElement.scrollHeight"
    assert browser.driver.execute_script(height) < 1500
    assert len(browser.text("#payload")) < 2000
    browser.review("folded")
    browser.tab_to(".folded summary")
    browser.keys("ENTER")
    assert len(browser.text("#payload")) > 100_000
    walk(browser, "unfolded")


def test_an_action_far_down_a_later_page_keeps_the_page_the_scroll_and_the_focus(site, browser):
    app = site.app(MODULE)
    app.tasks["charge"].delay("ann")
    copy_messages(site, 119)
    dead_letter(
        site, *(app.AsyncResult(row[0]) for row in site.query("SELECT task_id FROM workhorse.message"))
    )
    browser.open("/dead")
    browser.press("Next page")
    run, address = browser.driver.execute_script, browser.driver.current_url
    run("arguments[0].focus()", browser.find("tr[data-key='30'] button")[0])
    scrolled = run("return scrollY")
    browser.leave(lambda: browser.keys("ENTER"))
    assert (browser.driver.current_url, browser.text(".notice")) == (address, "Redrove 1 dead letter.")
    assert browser.has_focus("tr[data-key='29'] a")
    assert run("return scrollY") == pytest.approx(scrolled, abs=100)
    assert 0 <= run("return document.querySelector('.notice').getBoundingClientRect().top") < 100
    browser.review("place")


def test_every_page_says_that_the_database_is_down_and_recovers_whole(driver, tmp_path):  # noqa: F811
    with (
        Server() as server,
        contextlib.closing(Site(server.create_database("site"), tmp_path)) as site,
        browsing(site, driver, 1280) as browser,
    ):
        site.app(MODULE).tasks["charge"].delay("ann")
        browser.open("/tasks")
        server.stop()
        wait_until(lambda: browser.text(".freshness [role=status]") == "The database is down. Trying again.")
        assert "charge" in browser.text("#rows")
        for path in (
            "",
            "tasks",
            "dead",
            "workers",
            "contracts",
            "audit",
            "search?q=ann",
            "doctor?run=1",
            "stats",
        ):
            browser.open(path)
            assert browser.text("h1") == "The database is down", path
        driver.get_log("browser")
        browser.review("down")
        server.start()
        wait_until(lambda: driver.title.startswith("Stats"), 60)
        wait_until(lambda: browser.text("header [aria-current]") == "Stats")
        tint = "return getComputedStyle(document.querySelector(arguments[0])).borderColor"
        assert len({driver.execute_script(tint, f".spans {one}") for one in ("[aria-current]", "a")}) == 2
        Database.close_all()
