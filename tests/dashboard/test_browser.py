"""The flows in Chromium, at two widths. With SCREENSHOTS set to a folder, each page is saved there."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support import wait_until
from tests.support.operating import dead_letter, wait_for_dead_letters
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

    def leave(self, action):
        run = self.driver.execute_script
        run("window.left = true")
        action()
        wait_until(lambda: run("return !window.left && document.readyState == 'complete'"))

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
    # Here, because the quick tests collect this file without Selenium.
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
    return Browser(driver, address, request.param)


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

    browser.type("id", secret.id)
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
    browser.element("Redrive these…").click()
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
