"""The flows in Chromium, at two widths. With SCREENSHOTS set to a folder, each page is saved there."""

import os
import re
import shutil
from pathlib import Path

import pytest
from celery import chain, chord

from tests.support import wait_until
from tests.support.operating import copy_messages, dead_letter, wait_for_dead_letters
from tests.system.operators.releases import MODULE, mend

pytestmark = pytest.mark.browser

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run", "--no-proxy-server"),
    # These keep it off the network.
    *("--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"),
]


class Browser:
    def __init__(self, driver, address, width):
        self.driver = driver
        self.address = address
        self.width = width

    def open(self, path):
        self.driver.get(self.address + path.lstrip("/"))

    def find(self, selector):
        return self.driver.find_elements("css selector", selector)

    def text(self, selector="main"):
        return " ".join(element.text for element in self.find(selector))

    def element(self, label):
        return next(e for e in self.find("a, button, summary") if e.text == label)

    def press(self, label):
        self.leave(self.element(label).click)

    def type(self, name, text):
        self.leave(lambda: self.find(f"input[name={name}]")[0].send_keys(text + "\n"))

    def keys(self, *names):
        """Press keys, by their names in Selenium, wherever the focus is."""
        from selenium.webdriver import ActionChains, Keys

        ActionChains(self.driver).send_keys(*(getattr(Keys, name, name) for name in names)).perform()

    def tab_to(self, selector):
        for _ in range(60):
            if self.has_focus(selector):
                return
            self.keys("TAB")
        pytest.fail(f"The Tab key does not reach {selector}.")

    def has_focus(self, selector):
        return self.driver.execute_script("return document.activeElement.matches(arguments[0])", selector)

    def leave(self, action):
        run = self.driver.execute_script
        run("window.isOld = true")
        action()
        wait_until(lambda: run("return !window.isOld && document.readyState == 'complete'"))

    def review(self, name):
        """The page fits the screen, and nothing on it was refused or failed to load."""
        run = self.driver.execute_script
        assert run("return document.documentElement.scrollWidth") <= self.width
        assert run(
            "return [...document.querySelectorAll('.card')].every(c => c.scrollWidth <= c.clientWidth)"
        )
        assert self.driver.get_log("browser") == []
        if folder := os.environ.get("SCREENSHOTS"):
            self.driver.save_screenshot(Path(folder, f"{name}-{self.width}.png"))


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    # Here, because `make test` collects this file without Selenium.
    from selenium import webdriver

    browser, program = shutil.which("chromium"), shutil.which("chromedriver")
    assert browser, "This test needs Chromium: apt-get install chromium"
    assert program, "This test needs ChromeDriver: apt-get install chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    for flag in [*FLAGS, *as_root, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(program)) as driver:
        yield driver


@pytest.fixture(params=[1280, 375], ids=["desktop", "phone"])
def browser(request, site, app, driver):
    server = site.start(None, "workhorse", "dashboard", "--port=0")
    address = wait_until(lambda: re.search(r"http://\S+/", server.log), 60)[0]
    screen = {"width": request.param, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    yield Browser(driver, address, request.param)
    # Or the page would go on refreshing, from a server that has stopped, into the next test's log.
    driver.get("about:blank")
    driver.get_log("browser")


def test_a_failed_task_is_found_from_the_overview_redriven_and_seen_to_finish(site, app, browser):
    worker = site.worker(MODULE, "--pool=solo")
    first, *others = (app.tasks["fragile"].delay(n) for n in range(3))
    secret = app.tasks["mail.send"].delay("ann", "hunter2", "fail")
    wait_for_dead_letters(site, 4)
    browser.open("/")
    assert [bool(browser.find(f"#{chart} svg")) for chart in ("depth", "age", "failures")] == [True] * 3
    browser.review("overview")
    browser.press("Workers")
    assert worker.hostname in browser.text()
    browser.review("workers")

    browser.type("q", secret.id)
    assert "Hidden keys: /note/pin token" in browser.text("#payload")
    assert "hunter2" not in browser.driver.page_source
    browser.element("Traceback").click()
    assert "in send_two" in browser.text("#error")
    browser.review("task")

    browser.press("Dead letters")
    browser.review("dead")
    browser.press(first.id)
    assert "OSError('not mended yet')" in browser.text("#error")
    mend(site)
    browser.press("Redrive")
    assert browser.text(".notice") == "Redrove 1 dead letter."
    wait_until(lambda: browser.driver.refresh() or browser.text("h1") == "fragile succeeded")
    assert not browser.find(".notice")

    browser.press("Dead letters")
    browser.type("task", "fragile")
    browser.press("Redrive these…")
    browser.review("confirm")
    browser.press("Redrive 2 dead letters")
    assert "No dead letter matches." in browser.text()
    wait_until(
        lambda: (
            site.count("result WHERE task_id = ANY (%s) AND state = 'SUCCESS'", [r.id for r in others]) == 2
        )
    )


def test_versions_are_compared_and_a_pin_changes_what_producers_write(site, app, browser):
    dead_letter(site, app.tasks["mail.send"].delay("ann"))
    browser.open("/contracts")
    assert len(browser.find("rect.dead")) == 1
    browser.review("contracts")
    browser.press("mail.send")
    assert '"to"' in browser.text("del")
    assert '"recipient"' in browser.text("ins")
    browser.find("select[name=from]")[0].send_keys("2")
    browser.press("Compare")
    assert not browser.find("del, ins")

    browser.press("Pin 1")
    assert "Unless version 2 of mail.send has a downgrade function" in browser.text()
    browser.press("Pin it all the same")
    browser.review("contract")
    app.tasks["mail.send"].delay("bob")
    browser.press("Unpin")
    app.tasks["mail.send"].delay("eve")
    assert site.query("SELECT contract_version FROM workhorse.message ORDER BY id") == [("1",), ("2",)]


def test_tasks_are_filtered_and_paged_and_markup_in_them_is_text(site, app, browser):
    markup = "<img src=x onerror=alert(1)>"
    ids = [app.send_task(markup).id for _ in range(52)]
    app.tasks["echo"].delay()
    browser.open("/tasks")
    browser.type("task", markup)
    assert not browser.find("main img")
    browser.review("tasks")
    browser.press("Next page")
    assert browser.text("tbody th").split() == ids[50:]
    browser.press(ids[51])
    assert browser.text("h1") == f"{markup} ready"


def test_dead_letters_are_filtered_selected_and_discarded_by_keyboard_alone(site, app, browser):
    dead_letter(site, *(app.tasks["echo"].delay() for _ in range(3)), error="TimeoutError('slow')")
    dead_letter(site, app.tasks["echo"].delay(), error="KeyError('id')")
    browser.open("/dead")
    browser.tab_to("input[name=since]")
    browser.leave(lambda: browser.keys("monday", "ENTER"))
    assert "neither an age" in browser.text("label.wrong")
    wait_until(lambda: browser.has_focus("input[name=since]"))
    # Chromium logs the status 400.
    browser.driver.get_log("browser")
    browser.review("wrong-filter")
    browser.leave(lambda: browser.keys("END", *["BACKSPACE"] * 6, "ENTER"))
    browser.tab_to("#groups a")
    browser.leave(lambda: browser.keys("ENTER"))
    assert "3 match" in browser.text("h1")

    browser.tab_to("#all-rows")
    browser.keys("SPACE")
    browser.tab_to("input[name=row]")
    browser.keys("SPACE")
    browser.review("selected")
    browser.tab_to("button[value=discard]")
    browser.leave(lambda: browser.keys("ENTER"))
    browser.tab_to("button.danger")
    browser.leave(lambda: browser.keys("ENTER"))
    assert browser.text(".notice") == "Discarded 2 dead letters."
    assert site.query("SELECT id FROM workhorse.dead_letter ORDER BY id") == [(3,), (4,)]


def test_after_back_the_fields_and_the_confirmation_name_the_set_that_is_shown(site, app, browser):
    dead_letter(site, app.tasks["echo"].delay(), app.tasks["echo"].delay(), app.tasks["total"].delay([]))
    browser.open("/dead?task=echo")
    browser.find("input[name=task]")[0].clear()
    browser.type("task", "total")
    browser.driver.back()
    wait_until(lambda: browser.find("input[name=task]")[0].get_property("value") == "echo")
    browser.press("Redrive these…")
    assert browser.text(".facts") == "Task\necho"
    browser.press("Dry run")
    browser.driver.back()
    wait_until(lambda: browser.text("h1") == "Redrive 2 dead letters?")
    button = browser.element("Redrive 2 dead letters")
    browser.leave(lambda: browser.driver.execute_script("arguments[0].click(); arguments[0].click()", button))
    assert browser.text(".notice") == "Redrove 2 dead letters."
    assert site.query("SELECT task FROM workhorse.dead_letter") == [("total",)]


def test_a_page_refreshes_without_losing_the_users_place(site, app, browser):
    dead_letter(site, *(app.tasks["echo"].delay() for _ in range(40)))
    browser.open("/dead")
    run, as_of = browser.driver.execute_script, browser.text(".freshness time")
    browser.find("input[name=text]")[0].send_keys("half-ty")
    link = browser.find("#rows tr[data-key='30'] a")[0]
    run("arguments[0].focus(); arguments[0].scrollIntoView()", link)
    place = "return Math.round(arguments[0].getBoundingClientRect().top)"
    top = run(place, link)

    dead_letter(site, app.tasks["total"].delay([]))
    site.query("DELETE FROM workhorse.dead_letter WHERE id IN (1, 39)")
    wait_until(lambda: browser.text("h1 small") == "39", 60)
    rows = run("return [...document.querySelectorAll('#rows tbody tr')].map(row => +row.dataset.key)")
    assert rows == [41, 40, *range(38, 1, -1)]
    assert (browser.driver.switch_to.active_element, run(place, link)) == (link, pytest.approx(top, abs=2))
    assert browser.find("input[name=text]")[0].get_property("value") == "half-ty"
    assert browser.text(".freshness time") != as_of

    run("getSelection().selectAllChildren(arguments[0])", link)
    wait_until(lambda: browser.text(".freshness [role=status]") == "Paused while text is selected.")
    browser.find("input[name=row]")[0].click()
    wait_until(lambda: browser.text(".freshness [role=status]") == "Paused while rows are selected.")


def test_a_large_cancel_shows_its_progress_and_can_be_stopped(site, sql, app, browser):
    app.tasks["echo"].delay()
    copy_messages(site, 6999)
    browser.open("/tasks?task=echo&state=live")
    browser.press("Cancel these…")
    with sql.transaction():
        # Holds up the second request, in its first batch.
        sql.execute("INSERT INTO workhorse.revocation SELECT task_id FROM workhorse.message WHERE id = 2500")
        browser.press("Cancel 7,000 tasks")
        assert "2,000 of 7,000" in browser.text()
        wait_until(lambda: site.query("SELECT FROM pg_locks WHERE NOT granted"))
        browser.review("progress")
        browser.leave(lambda: browser.keys("ENTER"))
    wait_until(lambda: site.count("revocation") == 4000)

    browser.press("Cancel these…")
    browser.press("Cancel 3,000 tasks")
    wait_until(lambda: browser.find(".notice"), 60)
    assert (browser.text(".notice"), site.count("revocation")) == ("Cancelled 3,000 tasks.", 7000)


def test_a_failed_chord_is_drawn_resumed_and_seen_to_finish(site, app, browser):
    site.worker(MODULE, "--pool=solo")
    echo, fragile = app.tasks["echo"], app.tasks["fragile"].s()
    members = [echo.s(), echo.s(), fragile | echo.s(), echo.s()]
    last = chain(echo.s(1), chord(members, app.tasks["total"].s())).delay()
    wait_until(lambda: last.ready())
    browser.open(f"/tasks/{last.id}")
    assert len(browser.find("#canvas .group .step")) == 5
    browser.press("fragile")
    browser.review("canvas")
    mend(site)
    browser.press("Resume its chord…")
    browser.review("resume")
    browser.press("Redrive as chosen")
    assert browser.text(".notice") == "Redrove 1 dead letter."
    wait_until(lambda: len(browser.find(".step.succeeded")) == 7, 60)
    assert site.app().AsyncResult(last.id).get(timeout=30) == 4


def test_long_names_and_errors_and_persian_text_fit_the_screen(site, app, browser):
    name, persian = "n" * 300, "نامه\u200cنویس"
    for task in (name, persian):
        first = chain(app.signature(task), app.signature(name)).apply_async(queue=name).parent
        dead_letter(site, first, error=f"{'E' * 150}('{persian} {'x' * 60_000}')")
        app.send_task(task, queue=name)
    for label, path in [
        ("tasks", "/tasks"),
        ("dead", "/dead"),
        ("task", f"/tasks/{first.id}"),
        ("confirm", f"/dead?confirm=discard&task={name}"),
    ]:
        browser.open(path)
        assert name in browser.text()
        browser.review(f"long-{label}")
    browser.open("/dead")
    browser.type("text", persian)
    assert "2 match" in browser.text("h1")


def test_a_tasks_progress_is_a_named_bar_that_moves_by_itself(site, app, browser):
    task_id = app.tasks["fragile"].delay(1).id
    note = "<img src=x onerror=alert(1)>" * 20
    app.backend.store_result(task_id, {"current": 1250, "total": 5000, "note": note}, "PROGRESS")
    browser.open(f"/tasks/{task_id}")
    (bar,) = browser.find("progress")
    assert (bar.aria_role, bar.accessible_name) == ("progressbar", "Progress")
    assert (bar.get_property("position"), bar.get_attribute("aria-valuetext")) == (
        0.25,
        "1,250 of 5,000 (25%)",
    )
    assert "1,250 of 5,000 (25%)" in browser.text("#progress")
    assert note in browser.text("#result")
    browser.review("progress")
    app.backend.store_result(task_id, {"current": 4000, "total": 5000}, "PROGRESS")
    wait_until(lambda: bar.get_property("position") == 0.8, 60)


def test_a_task_is_paused_from_its_page_and_resumed_from_the_overview(site, app, browser):
    call = app.tasks["fragile"].delay(1)
    browser.open(f"/tasks/{call.id}")
    browser.press("Pause its task…")
    browser.type("for", "soon")
    assert "is not a length" in browser.text("#pause")
    # The browser logs the status of the refusal.
    browser.driver.get_log("browser")
    browser.find("input[name=for]")[0].clear()
    browser.type("for", "15m")
    assert "fragile" in browser.text("#pauses")
    browser.review("pauses")
    browser.press("Overview")
    browser.review("overview-paused")
    browser.press("Resume")
    assert "No task is paused." in browser.text("#pauses")
