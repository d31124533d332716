"""The page of schedules in Chromium, with 100,000 of them, at two widths."""

import pytest

from celery_workhorse.beat import set_schedule
from tests.dashboard.serving import serve
from tests.dashboard.test_browser import Browser, driver  # noqa: F401 (a fixture)
from tests.support import wait_until
from tests.support.operating import copy_schedules
from tests.system.beat import tasks

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)>" + "long" * 70


@pytest.fixture(scope="module")
def app(shared_site):
    app = shared_site.app(tasks.MODULE)
    set_schedule("report", app.tasks["note"].s("acme"), "0 9 29 2 *", timezone="Asia/Tokyo")
    copy_schedules(shared_site, 99_999)
    set_schedule(MARKUP, shared_site.app().signature("connect", [1, 2, 3]), 1)
    shared_site.worker(tasks.MODULE, "--pool=solo")
    shared_site.beat(
        tasks.MODULE, beat_scheduler=tasks.SCHEDULER, beat_schedule=tasks.schedule_of({"poll": 2})
    )
    wait_until(lambda: shared_site.count("beat_entry WHERE error IS NOT NULL OR sent_at IS NOT NULL") == 2)
    return app


@pytest.fixture(params=[1280, 375], ids=["desktop", "phone"])
def browser(request, shared_site, app, driver):  # noqa: F811
    screen = {"width": request.param, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    yield Browser(driver, f"http://127.0.0.1:{serve(shared_site).port}/", request.param)
    driver.get("about:blank")
    driver.get_log("browser")


def names(browser):
    return [link.text for link in browser.find("#rows tbody th a")]


def test_a_schedule_is_found_among_many_and_then_run_paused_and_deleted(shared_site, app, browser):
    set_schedule("acme log-in", app.tasks["log_in"].s("ann", "hunter2").set(tags={"shop": "acme"}), 86400)
    browser.open("/")
    browser.press("Schedules")
    assert ("100,003" in browser.text("h1"), "has 1 beat" in browser.text("#beats")) == (True, True)
    first = names(browser)
    assert (len(first), MARKUP in first, browser.find("main img")) == (50, True, [])
    assert "takes 2 positional arguments" in browser.text("#rows")
    browser.review("schedules")
    browser.press("Next page")
    assert names(browser)[0] == f"report {int(first[-1][-6:]) + 1:06}"
    browser.press("Previous page")
    assert names(browser) == first

    browser.type("search", "REPORT 0999")
    assert "100 match" in browser.text("h1")
    browser.press("Next page")
    assert names(browser)[-1] == "report 099999"
    browser.open("/schedules?state=failing")
    browser.press(MARKUP)
    browser.review("schedule-failing")

    browser.open("/schedules")
    browser.type("search", "shop=acme")
    browser.press("acme log-in")
    assert ("ann" in browser.text(), "hunter2" in browser.driver.page_source) == (True, False)
    browser.press("Pause")
    assert "paused" in browser.text("h1")
    browser.press("Run now")
    wait_until(lambda: browser.driver.refresh() or "succeeded" in browser.text("#facts"))
    browser.review("schedule")
    browser.press("Delete…")
    browser.review("schedule-delete")
    browser.press("Delete the schedule")
    assert ("Deleted" in browser.text(".notice"), "100,002" in browser.text("h1")) == (True, True)
