"""The HTML page, in a real browser."""

import json
import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from lightning_dataperf.cli.main import main
from lightning_dataperf.report import files as report_files
from tests import support
from tests.report.runs import recorded
from tests.stages.support import scripted

STORED = support.ROOT / "tests/stored/report-0.4.0.json"  # It has two ranks, a tuner and both caches.
MARKUP = "</title></svg><script>document.title='ran'</script><img src=x>\"'&amp;\x1b[31m"


@pytest.fixture
def show():
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = ["headless", "disable-dev-shm-usage", "disable-background-networking", "disable-component-update"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):  # Chromium has no sandbox for root.
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:

        def show(report, width=1100, command=("report",)):
            assert main([*command, str(report), "--html", "page.html"]) == 0
            browser.set_window_size(width, 800)
            browser.get(Path("page.html").absolute().as_uri())
            assert not browser.get_log("browser")
            assert not browser.execute_script("return performance.getEntriesByType('resource')")
            return browser

        yield show


def test_a_tuned_run_shows_its_verdict_first_and_its_decisions_on_the_timeline(show):
    report_files.save(report := recorded("slow storage, tuned"), "dataperf.json")
    page = show("dataperf.json")
    sections = sorted(page.find_elements(By.TAG_NAME, "section"), key=lambda section: section.rect["y"])
    assert [each.get_attribute("id") for each in sections][:4] == ["verdict", "timeline", "startup", "loader-train"]
    assert sections[0].text.startswith("The loader waits for storage") and " read_slowly" in sections[0].text
    marks, waits = (page.find_elements(By.CSS_SELECTOR, f"svg {kind}") for kind in (".decision line", "rect.wait"))
    assert len(waits) == 60 and len(marks) == len({decision.step for decision in report.decisions}) > 0
    assert marks[0].rect["x"] == pytest.approx(waits[report.decisions[0].step].rect["x"], abs=2)


@pytest.mark.parametrize("width", [500, 1100])
def test_ranks_are_shown_and_the_page_fits_its_window(show, width):
    page = show(STORED, width)
    assert len(page.find_elements(By.CSS_SELECTOR, "#ranks .bar")) == 2
    assert page.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_the_page_has_the_runs_origin_placements_savings_transforms_and_flame_graph(show):
    report, page = report_files.load(str(STORED)), show(STORED)
    shown = {each.get_attribute("id"): each.text for each in page.find_elements(By.TAG_NAME, "section")}
    assert all(part in shown["verdict"] for part in (report.origin.command, report.origin.started, report.origin.host))
    assert "elastic" in shown["placements"] and "Jitter" in shown["transforms-train"]
    assert "time saved" in shown["decode-cache"] and "time saved" in shown["sample-caches"]
    flame, boxes = report.profiles["train"].flame, page.find_elements(By.CSS_SELECTOR, "#flame-train rect")
    share = sum(seconds for path, seconds in flame.items() if path.startswith("dataset")) / sum(flame.values())
    whole = page.find_element(By.CSS_SELECTOR, "#flame-train svg").rect["width"]
    assert boxes[0].rect["width"] / whole == pytest.approx(share, abs=0.01)


def test_the_users_text_stays_text(show, capsys):
    def spoil(value):
        if isinstance(value, dict):
            return {MARKUP if key == "train" or ";" in key else key: spoil(inner) for key, inner in value.items()}
        return list(map(spoil, value)) if isinstance(value, list) else MARKUP if isinstance(value, str) else value

    Path("odd.json").write_text(json.dumps(spoil(json.loads(STORED.read_text()))))
    page = show("odd.json")
    assert not page.find_elements(By.CSS_SELECTOR, "script, img") and page.title == "dataperf: odd.json"
    assert MARKUP.partition("\x1b")[0] in page.find_element(By.ID, "verdict").text
    assert main(["report", "odd.json"]) == main(["compare", "odd.json", "odd.json"]) == 0
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize("command", [("report",), ("compare", "before")])
def test_stages_are_drawn_to_scale_and_their_names_stay_text(show, command):
    scripted({MARKUP: {"conv": 3, MARKUP: 1}, "neck": {"conv": 1}}).save("before")
    scripted({MARKUP: {"conv": 3, MARKUP: 1}, "neck": {"conv": 8}}, name=MARKUP).save("after")
    page = show("after", command=command)
    widths = [bar.rect["width"] for bar in page.find_elements(By.CSS_SELECTOR, "#forward .bar .compute")]
    expected = [3, 8] if command == ("report",) else [3, 3, 1, 8]
    assert [8 * width / max(widths) for width in widths[: len(expected)]] == pytest.approx(expected, abs=0.1)
    assert "neck" in page.find_element(By.TAG_NAME, "h1").text and not page.find_elements(
        By.CSS_SELECTOR, "script, img"
    )
