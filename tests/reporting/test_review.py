"""Look, listen and correct, in each browser."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from sepkit.batch.job import Item, Job
from sepkit.batch.separating import separate_file
from sepkit.dsp.events import Events
from sepkit.methods.protocol import Blocks, Given, Notes, Parts
from tests.helpers import read, run, summary, table, voice, write
from tests.reporting.pages import Page

RATE, SECONDS, N_PULSES, DOUBTFUL = 8000, 150, 100_000, 77_777


class Crowded:
    """A method with a pulse every 1.5 ms, whose stems can be told apart by ear: one is 60 dB down, and swapped."""

    blocks, notes = Blocks.lasting(35, 1, RATE, placed=True), Notes()

    def fit(self, recording, given):
        return self

    def apply(self, audio, start):
        numbers = torch.arange(N_PULSES)
        times, sure = (numbers.double() + 0.5) * SECONDS / N_PULSES - start / RATE, 1 - 0.7 * (numbers == DOUBTFUL)
        known = 1e-3 * audio.flip(0)
        events = Events.of(times, numbers % 2, sure, sure, ("tick", "tock"), 0.0)
        return Parts({"known": known, "background": audio - known}, known, events)


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """A result, moved from where it was made and with its input gone; and the input's samples."""
    home = tmp_path_factory.mktemp("long")
    audio = 0.1 * np.random.default_rng(0).standard_normal((2, SECONDS * RATE))
    item = Item(write(home / "long.wav", audio, RATE), home / "long")
    separate_file(Job(Crowded(), Given(), home), item, torch.device("cpu"))
    item.path.unlink()
    return item.folder.rename(home / "a copy #1"), audio


def test_any_moment_of_any_channel_is_heard_before_and_after_and_a_quiet_stem_is_raised(long, browser):
    folder, audio = long
    page = Page(browser, folder / "report.html").click("#timeline", along=0.7)
    assert page.cursor == pytest.approx(105, abs=0.2)  # where two pieces meet
    Select(page.one("#channel")).select_by_visible_text("2")
    page.settled().click("#play")
    near = slice(100 * RATE, 110 * RATE)
    before, gain = page.hears(audio[1, near], RATE)
    assert 1.8 < before < 8.2 and 1 < gain < 3
    page.click("#hear [value='1']")
    later, raised = page.hears(read(folder / "known.wav")[1, near], RATE)
    assert later > before + 0.1, "a switch must not start again"
    assert raised == pytest.approx(250 * gain, rel=0.3) and "raised by 4" in page.text("#after .caption")
    page.click("#raise")
    assert page.hears(read(folder / "known.wav")[1, near], RATE)[1] == pytest.approx(gain, rel=0.02)
    Select(page.one("#channel")).select_by_visible_text("1")
    page.type("#moment", "2:29.5").press("b")
    assert 3.9 < page.hears(audio[0, 140 * RATE :], RATE)[0] < 10
    assert page.press("p").text("#play") == "Play"


def test_the_doubtful_pulse_of_100_000_comes_first_and_the_keyboard_reaches_it(long, browser):
    page = Page(browser, long[0] / "report.html")
    assert "100,000 pulses" in page.text("#findings") and "1 doubtful pulse," in page.text("#findings")
    assert "30%" in page.text("#pulses tbody tr.warned:first-child")
    page.one("#next-page").send_keys(Keys.TAB)
    assert page.press(Keys.ENTER).cursor == pytest.approx((DOUBTFUL + 0.5) * SECONDS / N_PULSES)
    page.press(Keys.TAB, Keys.TAB, Keys.ENTER)
    assert page.text("#changes") == "1 deleted; not saved yet."
    assert page.press(Keys.ENTER).text("#changes") == "No changes."
    page.one("#timeline").send_keys(Keys.END)
    assert page.settled().cursor == SECONDS and page.press(Keys.LEFT).cursor == pytest.approx(SECONDS - 0.25)
    controls = [x for x in page.all("button, select, input, [role=slider]") if x.is_displayed()]
    assert len(controls) > 40 and all(len(x.accessible_name) > 3 for x in controls)


def test_all_that_a_report_loads_is_in_it_or_in_its_folder(long, browser):
    page = Page(browser, long[0] / "report.html")
    # A script is taken out again once it has loaded, and not every browser lists a file among the resources.
    browser.execute_script("""
        window.added = [];
        new MutationObserver(changes => added.push(...changes.flatMap(x => [...x.addedNodes])))
            .observe(document, {childList: true, subtree: true});
    """)
    page.click("#timeline", along=0.7).click("#play").click("#play")
    addresses = browser.execute_script("""
        const elements = [...document.querySelectorAll("*"), ...added];
        const fetched = performance.getEntriesByType("resource").map(x => x.name);
        return [...fetched, ...elements.flatMap(x => [x.src, x.srcset, x.matches?.("link") && x.href])].filter(Boolean);
    """)
    files = {x for x in addresses if not x.startswith("data:")}
    assert files and files <= {path.as_uri() for path in long[0].glob("report_files/*.js")}
    assert not re.search(r"@import|url\(", "".join(x.get_attribute("textContent") for x in page.all("style")))


def test_a_report_without_its_folder_says_what_is_missing(long, browser, tmp_path):
    page = Page(browser, shutil.copy(long[0] / "report.html", tmp_path))
    assert "report_files/0.js is missing" in page.text("#trouble")
    assert page.click("#play").text("#play") == "Play" and page.all("#pulses tbody tr")


def test_the_reports_sound_is_part_of_the_result_and_is_replaced_with_it(long, tmp_path):
    folder = shutil.copytree(long[0], tmp_path / "long")
    assert {"report_files/0.js", "report_files/1.js"} < summary(folder)["written"].keys()
    item = Item(write(tmp_path / "long.wav", long[1][:, :RATE], RATE), folder)
    separate_file(Job(Crowded(), Given(), tmp_path, overwrite=True), item, torch.device("cpu"))
    assert not [path for path in folder.iterdir() if path.is_dir()]


def test_it_fits_360_pixels_follows_dark_mode_and_prints_on_white(long, browser, tmp_path):
    # Neither browser lets its window be as narrow as a frame.
    (tmp_path / "phone.html").write_text(f'<iframe width=360 height=700 src="{(long[0] / "report.html").as_uri()}">')
    Page(browser, tmp_path / "phone.html")
    browser.switch_to.frame(0)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth && innerWidth") == 360
    box, labels = browser.execute_script("""
        const range = new Range(), box = (x) => (range.selectNodeContents(x), range.getBoundingClientRect());
        const line = document.querySelector('#timeline');
        const labels = [...line.querySelectorAll('.axis span')].filter(x => x.offsetWidth);
        return [line.getBoundingClientRect(), labels.map(x => [x.textContent, box(x)])]""")
    assert [text for text, _ in labels] == ["0:00:00", "0:01:00", "0:02:00"]
    for seconds, (_, label) in zip((0, 60, 120), labels, strict=True):
        assert label["x"] + label["width"] / 2 == pytest.approx(box["x"] + box["width"] * seconds / SECONDS, abs=2)

    def paper(**media):
        if media:
            browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        return browser.execute_script("return +getComputedStyle(document.body).backgroundColor.match(/\\d+/)")

    page = Page(browser, long[0] / "report.html")
    if browser.name == "firefox":  # which is set to dark
        assert paper() < 40
    else:
        dark = [{"name": "prefers-color-scheme", "value": "dark"}]
        assert paper() == 255 and paper(features=dark) < 40 and paper(features=dark, media="print") == 255
        assert not page.one("#play").is_displayed() and page.one("#before .spectrogram").is_displayed()
        paper(features=[])


@pytest.mark.skipif(os.name != "posix", reason="the command is for a POSIX shell")
def test_corrections_are_saved_with_a_command_that_applies_them(case, browser):
    name = "it's a, $(take) =1"
    Path("in/day 1").mkdir(parents=True)
    shutil.copy("mix.wav", "in/other.wav")
    Path("mix.wav").rename(f"in/day 1/{name}.wav")
    Path("known/open.wav").rename('known/=a, "b".wav')
    assert not run("separate", "input=in", "known=known", "start=0.1", "method.sensitivity=2", "workers=1")
    folder = Path("separated/day 1", name).resolve()
    found = [(float(x["time_s"]), x["template"]) for x in table(folder / "events.csv")]
    page = Page(browser, folder / "report.html")
    Select(page.one("#order")).select_by_visible_text("by time")
    page.click("#pulses tr:nth-child(2) td:last-child button").click("#pulses tr:nth-child(3) td:last-child button")
    page.click("#undo")
    kind = Select(page.one("#pulses tr:nth-child(4) select"))
    next(x for x in kind.options if not x.is_selected()).click()
    Select(page.one("#new-kind")).select_by_visible_text("loaded")
    page.type("#moment", "0:00:00.150").click("#add")
    assert page.text("#changes") == "1 deleted, 1 relabelled, 1 added; not saved yet."
    page.click("#save")
    offered = Path(page.one("#saved-at").get_property("value"))
    page.until(lambda: (saved := browser.downloads / offered.name).exists() and saved.stat().st_size)
    path = shutil.move(browser.downloads / offered.name, Path("Al's $table, 1.csv").resolve())
    command = page.type("#saved-at", str(path)).one("#command").get_property("textContent")

    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {command}"], text=True).splitlines()
    os.chdir("truth")
    assert words[0] == "sepkit-separate" and not run("separate", *words[1:])
    other = next(label for _, label in found if label != found[3][1])
    wanted = [(0.15, "loaded"), found[0], found[2], (found[3][0], other), *found[4:]]
    rows = table(folder / "events.csv")
    assert [x["template"] for x in rows] == [label for _, label in wanted]
    assert [float(x["time_s"]) for x in rows] == pytest.approx([time for time, _ in wanted], abs=0.01)
    assert summary(folder)["config"]["method"]["sensitivity"] == 2 and summary(folder)["audio"]["start_s"] == 0.1
    page = Page(browser, folder / "report.html")
    assert "given" in page.text("#pulses tbody tr") and "that you listed" in page.text("#findings")


@pytest.mark.parametrize("images", [False, True])
def test_each_of_many_sources_is_heard_whether_mono_or_on_every_channel(tmp_path, monkeypatch, browser, images):
    monkeypatch.chdir(tmp_path)
    voices = torch.stack([voice("high", RATE, 2), voice("low", RATE, 2)])
    write("mix.wav", torch.tensor([[0.9, 0.3], [0.2, 0.8]]) @ (voices + 0.01 * torch.randn_like(voices)), RATE)
    assert not run("separate", "input=mix.wav", "mixing=[[0.9,0.3],[0.2,0.8]]", f"images={images}")
    page = Page(browser, "separated/mix/report.html")
    assert "Separated 2 sources" in page.text("#findings") and not page.all("#pulses")
    Select(page.one("#channel")).select_by_visible_text("2")
    assert page.settled().click("#play").hears(read("mix.wav")[1], RATE)[1] > 0
    page.click("#hear [value='2']")
    assert page.hears(np.atleast_2d(read("separated/mix/source2.wav"))[-1], RATE)[1] > 0
    assert page.text("#after .caption") == "source2" + ", channel 2" * images
