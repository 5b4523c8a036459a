"""Headless browsers that open local files, and ask nothing of any network."""

import os
import shutil
from contextlib import contextmanager
from unittest.mock import patch

import pytest

PROGRAMS = {"chromium": ("chromium", "chromedriver"), "firefox": ("firefox-esr", "geckodriver")}
_CHROMIUM_FLAGS = [
    *("headless", "no-first-run", "disable-gpu", "disable-quic", "disable-sync"),
    *("disable-background-networking", "disable-component-update", "host-resolver-rules=MAP * ~NOTFOUND"),
]
_FIREFOX_OFF = [
    *("app.normandy.enabled", "app.update.auto", "browser.region.update.enabled", "extensions.update.enabled"),
    *("datareporting.healthreport.uploadEnabled", "datareporting.policy.dataSubmissionEnabled"),
    *("network.captive-portal-service.enabled", "network.connectivity-service.enabled", "toolkit.telemetry.enabled"),
    *("browser.safebrowsing.malware.enabled", "browser.safebrowsing.phishing.enabled", "dom.push.connection.enabled"),
]


@contextmanager
def started(name, profile):
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = map(shutil.which, PROGRAMS[name])
    if not (program and driver):
        pytest.skip(f"needs {' and '.join(PROGRAMS[name])}")
    if name == "chromium":
        options, start, service = webdriver.ChromeOptions(), webdriver.Chrome, webdriver.ChromeService(driver)
        for flag in [*_CHROMIUM_FLAGS, f"user-data-dir={profile}", *["no-sandbox"] * (os.geteuid() == 0)]:
            options.add_argument(f"--{flag}")
    else:
        options, start, service = webdriver.FirefoxOptions(), webdriver.Firefox, webdriver.FirefoxService(driver)
        options.add_argument("-headless")
        options.preferences.update(dict.fromkeys(_FIREFOX_OFF, False))
        options.preferences.update({"network.dns.disabled": True, "network.trr.mode": 5})
    options.binary_location = program
    with patch.dict(os.environ, SE_OFFLINE="true", SE_AVOID_STATS="true"), start(options, service) as browser:
        yield browser


def wait(browser, condition):
    from selenium.webdriver.support.wait import WebDriverWait

    WebDriverWait(browser, 120, poll_frequency=0.1).until(lambda _: condition())


def resize(browser, width, height=720):
    """Give the page this much room, and wait until each chart is drawn for it."""
    borders = browser.execute_script("return [outerWidth - innerWidth, outerHeight - innerHeight]")
    browser.set_window_size(width + borders[0], height + borders[1])
    drawn = "[...document.querySelectorAll('.chart')].every((chart) => chart.dataset.width == chart.clientWidth)"
    wait(browser, lambda: browser.execute_script(f"return innerWidth === {width} && {drawn}"))
