"""The report as a reader uses it, in real browsers."""

import numpy as np
import polars as pl
import pytest

import trajframe as tj
from tests.analysis.tables import counting, store
from tests.plot.browsers import PROGRAMS, resize, started, wait
from tests.plot.test_browser import PICTURES
from tests.plot.test_files import HOSTILE

pytestmark = pytest.mark.slow

LONG = [f"ppo_halfcheetah_lr0.0003_clip0.2_entropy0.01_variant{n}" for n in range(11)]
# For each chart: how far it passes its frame, the least size of its text on the screen, and that text.
MEASURE_CHARTS = """
return [...document.querySelectorAll('.chart')].map((chart) => {
  const texts = [...chart.querySelectorAll('svg.marks text')].filter((text) => text.textContent);
  const scale = ({ a, b }) => Math.hypot(a, b);
  const sizes = texts.map((text) => parseFloat(getComputedStyle(text).fontSize) * scale(text.getScreenCTM()));
  return [chart.scrollWidth - chart.clientWidth, Math.min(...sizes), texts.map((text) => text.textContent).join(' ')];
})"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    runs = tmp_path_factory.mktemp("runs")
    talk = counting([3, 2], rewards=[500, 100]).with_columns(action=pl.lit(HOSTILE[3]))
    store(talk.drop("run"), runs, "talk", group=HOSTILE[0], env="Talk-v0")
    final = pl.Series([None] * 3 + [PICTURES[4].ravel().tolist()], dtype=pl.List(pl.UInt8))
    store(counting([4], rewards=[100]).with_columns(state=PICTURES[:4], final_state=final), runs, "film", env="Talk-v0")
    for n, name in enumerate(LONG):
        metrics = [{"global_step": step, "loss": n + step} for step in range(2)]
        store(counting([1, 1], rewards=[n, n + 0.5]), runs, name, env="Talk-v0", metrics=metrics)
    tj.collect("CartPole-v1", n_episodes=12, out=runs, name="cart", action_names=["left", "right"])
    return tj.plot.report(runs, tmp_path_factory.mktemp("page") / "report.html")


@pytest.fixture(scope="module", params=list(PROGRAMS))
def browser(request, report, tmp_path_factory):
    with started(request.param, tmp_path_factory.mktemp("profile")) as opened:
        resize(opened, 1280)
        opened.get(report.as_uri())
        yield opened


def test_a_reader_uses_the_report_at_three_widths(browser):
    """One test, so that one browser serves it however the tests are shared among processes."""
    for width in (1280, 720, 500):
        resize(browser, width)
        check_charts(browser)
        check_that_a_clicked_episode_is_in_view(browser)
    check_sorting_and_finding(browser)
    check_keys(browser)
    check_the_ends_of_episodes(browser)
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    if browser.name == "chrome":
        assert browser.get_log("browser") == []


def find(browser, selector):
    return browser.find_elements("css selector", selector)


def column(browser, heading):
    script = "return [...document.querySelectorAll('.list tr')].map((row) => [...row.cells].map((x) => x.textContent))"
    headings, *rows = browser.execute_script(script)
    return [row[headings.index(heading)] for row in rows]


def type_into(browser, name, text):
    from selenium.webdriver import Keys

    [box] = find(browser, f"input[name={name}]")
    box.send_keys(Keys.END, Keys.BACKSPACE * len(box.get_property("value")), text)


def opened_episode(browser):
    return find(browser, ".detail h3")[0].text


def check_charts(browser):
    charts = browser.execute_script(MEASURE_CHARTS)
    assert len(charts) == 7
    assert all(excess == 0 and size > 9.9 and "…" not in text for excess, size, text in charts), charts
    assert all(name in charts[1][2] for name in LONG), "the learning curves name every run"
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def check_that_a_clicked_episode_is_in_view(browser):
    for place in (5, 1):
        row = find(browser, ".list td:first-child")[place]
        browser.execute_script("arguments[0].scrollIntoView({block: 'end'})", row)
        row.click()
        assert opened_episode(browser).endswith(f"of {column(browser, 'run')[place]}")
        in_view = "const box = arguments[0].getBoundingClientRect(); return box.top >= 0 && box.bottom <= innerHeight"
        assert all(browser.execute_script(in_view, find(browser, f".detail {x}")[0]) for x in ("h3", ".play"))


def check_sorting_and_finding(browser):
    type_into(browser, "text", "1")
    assert set(column(browser, "episode")) == {"1"}
    type_into(browser, "text", "cart 11")
    assert (column(browser, "run"), column(browser, "episode")) == (["cart"], ["11"])
    type_into(browser, "text", "")
    type_into(browser, "least", "200")
    assert column(browser, "return") == ["1,500", "400", "200"] and column(browser, "group")[0] == HOSTILE[0]
    next(button for button in find(browser, ".list th button") if button.text == "return").click()
    assert column(browser, "return") == ["200", "400", "1,500"]


def check_keys(browser):
    from selenium.webdriver import Keys

    find(browser, ".list td")[0].click()
    find(browser, ".detail input")[0].send_keys(Keys.ARROW_RIGHT)
    assert [reading.text for reading in find(browser, ".names b")] == ["4", "-4", "100"]
    assert find(browser, ".words")[0].text == HOSTILE[3] and "talk --episode 1" in find(browser, ".detail code")[0].text
    find(browser, ".list tbody tr")[0].send_keys(Keys.TAB)
    assert opened_episode(browser) == "Episode 1 of talk"
    browser.switch_to.active_element.send_keys(Keys.ENTER)
    assert opened_episode(browser) == "Episode 0 of film"


def check_the_ends_of_episodes(browser):
    from selenium.webdriver import Keys

    find(browser, ".play")[0].click()
    wait(browser, lambda: "The final state" in find(browser, ".frame p")[0].text)
    script = "return [...document.querySelector('.frame canvas').getContext('2d').getImageData(0, 0, 12, 10).data]"
    assert (np.reshape(browser.execute_script(script), (10, 12, 4))[..., :3] == PICTURES[4]).all()

    type_into(browser, "least", "")
    type_into(browser, "text", "cart 0" + Keys.ENTER)
    assert find(browser, ".names b")[4].text in ("left", "right")
    find(browser, ".detail input")[0].send_keys(Keys.END)
    assert find(browser, ".position")[0].text == "final state"
    assert abs(float(find(browser, ".names b")[2].text)) > 0.2094, "the pole has fallen"
