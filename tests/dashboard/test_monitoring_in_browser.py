"""The charts, the queues and a rollback in Chromium, by keyboard alone and at two widths."""

import pytest

from tests.dashboard.serving import serve
from tests.dashboard.test_browser import Browser, driver  # noqa: F401 (a fixture)
from tests.support.operating import dead_letter, pretend_worker, url_only
from tests.system.operators.releases import MODULE

pytestmark = pytest.mark.browser

TAB, ENTER = "\ue004", "\ue007"

FOCUSED_IF_LABELLED = """
const one = document.activeElement;
return [one.ariaLabel, one.name, one.innerText].includes(arguments[0]) ? one : null;
"""

MARKUP = "<img src=x onerror=alert(1)>" + "long" * 70

# Version 2 takes over in the last 25 minutes. It is slower, and fails more.
ROLLOUT = """
INSERT INTO workhorse.uncounted_attempt
SELECT now() - age * interval '1 minute', version * (0.05 + 0.3 * noise), 2 * noise ^ 9, task,
    version, 'celery', CASE WHEN noise < 0.02 * version ^ 3 THEN 'failed' ELSE 'succeeded' END
FROM generate_series(0, 59) age, generate_series(1, 40) n, unnest(ARRAY['mail.send', 'mail.log', %s]) task,
    LATERAL (SELECT CASE WHEN n > 4 * (age - 15) THEN 2 ELSE 1 END) chosen (version),
    abs(sin(n * 7 + age * 13)) noise
WHERE task = 'mail.send' OR n %% length(task) = 0 OR n + age = 40
"""


@pytest.fixture(params=[1280, 375], ids=["desktop", "phone"])
def browser(request, site, app, driver):  # noqa: F811
    site.query(ROLLOUT, MARKUP)
    screen = {"width": request.param, "height": 1500, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    yield Browser(driver, f"http://127.0.0.1:{serve(site, MODULE).port}/", request.param)
    driver.get("about:blank")


def tab_to(browser, label):
    from selenium.webdriver import ActionChains

    for _ in range(150):
        ActionChains(browser.driver).send_keys(TAB).perform()
        if focused := browser.driver.execute_script(FOCUSED_IF_LABELLED, label):
            return focused
    raise AssertionError(f"The Tab key does not reach {label!r}")


def enter(browser, label):
    element = tab_to(browser, label)
    browser.leave(lambda: element.send_keys(ENTER))


def test_two_versions_are_compared_in_charts_and_in_numbers(browser):
    browser.open("/")
    enter(browser, "Stats")
    assert (MARKUP in browser.text("#groups"), browser.find("main img")) == (True, [])
    browser.review("stats")
    enter(browser, "mail.send")
    assert browser.text("#failures .legend") == "Version 1\nVersion 2"
    for chart in ("throughput", "failures", "run", "wait"):
        lines = browser.find(f"#{chart} path.line:not(.dots)")
        assert [line.rect["width"] > 80 for line in lines] == [True, True]
    tab_to(browser, "The numbers").send_keys(ENTER)
    assert len(browser.find("#throughput details[open] tbody tr")) >= 60
    tab_to(browser, "Attempts a minute")
    browser.review("stats-versions")
    enter(browser, "7d")
    assert "Version 2" in browser.text("#groups")
    browser.review("stats-week")
    since = tab_to(browser, "since")
    browser.leave(lambda: since.send_keys("monday" + ENTER))
    assert "neither an age" in browser.text(".wrong")
    browser.driver.get_log("browser")


def test_a_queue_is_paused_and_the_doctor_and_the_audit_say_so(site, app, browser):
    app.tasks["echo"].delay()
    app.tasks["echo"].apply_async(queue=MARKUP)
    # The doctor watches this one for some seconds, so its page comes in parts.
    app.tasks["echo"].apply_async(queue="still")
    pretend_worker(site, MARKUP, ["celery", "still"], {"echo": None, MARKUP: [1]})
    url_only(site)("queues", "pause", MARKUP)
    browser.open("/")
    enter(browser, "Pause celery")
    assert "Paused celery." in browser.text(".notice")
    browser.review("overview-paused")
    enter(browser, "all of them")
    assert "anonymous@127.0.0.1 (dashboard)" in browser.text()
    browser.review("audit")
    enter(browser, "Doctor")
    enter(browser, "Run the checks")
    assert "The queue 'celery' is paused" in browser.text(".finding")
    assert (MARKUP in browser.text(), browser.find("main img")) == (True, [])
    assert {line.is_displayed() for line in browser.find(".steps p")} == {False}
    browser.review("doctor")
    enter(browser, "Workers")
    browser.review("workers-long")
    enter(browser, "Encryption keys")
    enter(browser, "List the keys")
    assert "Nothing is encrypted" in browser.text()
    browser.review("keys")


def test_a_version_is_read_and_rolled_back(site, app, browser):
    send = app.tasks["mail.send"]
    send.delay("ann"), dead_letter(site, send.delay("bob")), send.map(["eve"]).delay()
    site.query(
        "UPDATE workhorse.message SET due_at = 'infinity', "
        "blocked_on = 'needs version', blocked_value = '{mail.send,2}', "
        "first_deferred_at = now()"
    )
    browser.open("/contracts")
    enter(browser, "mail.send")
    enter(browser, "Version 2")
    assert "'recipient' is new" in browser.text("#changes")
    assert "stuck" in browser.text("#blocked")
    browser.review("version")
    enter(browser, "mail.send")
    enter(browser, "Version 1")
    enter(browser, "Roll back to 1…")
    assert "Nothing has changed yet." in browser.text()
    browser.review("rollback")
    enter(browser, "Roll back to version 1")
    assert "Downgraded 1 message and 1 dead letter" in browser.text()
    enter(browser, "Back to the contract")
    enter(browser, "Unpin")
    assert browser.text(".notice") == "Lifted the pin."
    browser.review("contract-unpinned")
