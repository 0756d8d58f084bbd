import re
import shutil
from pathlib import Path
from urllib.parse import unquote

import pytest
from selenium.webdriver.common.by import By
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sepkit.methods import METHODS
from tests.helpers import ROOT, run, table
from tests.reporting.pages import Page

MARKUP = "<img src=x onerror=alert(1)> & #1"


def test_the_index_counts_failures_and_leads_to_a_report_that_shows_names_as_text_and_leads_back(case, browser):
    shutil.copy("mix.wav", f"{MARKUP}.wav")
    Path("known/open.wav").rename("known/<!--<script>open.wav")
    Path("zero.wav").write_text("no audio")
    shutil.copytree(ROOT / "tests/stored/1/result", "separated/old")
    Path("separated/index.html").write_text("mine")
    assert "zero.wav" in run("separate", f"input=[zero.wav,{MARKUP}.wav]", "known=known", "reference=truth")
    page = Page(browser, "separated/index-2.html")
    assert page.text(".tally") == "3 recordings: 1 failed, 1 with a warning."
    assert "zero.wav failed" in page.text("tbody tr.failed:first-child") and "outdated" in page.text("tr.warned")
    browser.find_element(By.PARTIAL_LINK_TEXT, f"{MARKUP}.wav").click()
    assert page.settled().text("h1") == f"{MARKUP}.wav"
    assert browser.execute_script("return [...document.images].map(x => x.naturalWidth)") == [960] * 3
    assert len({x.get_attribute("stroke") for x in page.all(".lane path")}) == 2
    burst, cells = table(f"separated/{MARKUP}/bursts.csv")[0], [x.text for x in page.all("#bursts td")]
    assert cells[2:4] == [f"{float(burst['lowered_db']):.0f} dB", burst["pulses"]]
    assert "<!--<script>open, as adapted" in {x.text.split(" (")[0] for x in page.all("figcaption")}
    page.click("nav a")
    page.click("tr.warned a")
    assert page.text("h1") == "mix.wav"


def links(page):
    addresses = re.findall(r'<a href="(\./[^"#]*\.html)', page.read_text("utf-8"))
    return [(page.parent / unquote(x)).resolve() for x in addresses]


def test_a_sweep_has_an_index_that_also_keeps_the_folders_other_results(case):
    assert not run("separate", "input=mix.wav", "known=known", "end=1")
    assert "<nav hidden>" in Path("separated/mix/report.html").read_text("utf-8")
    assert "absent.wav" in run("separate", "-m", "input=absent.wav,mix.wav", "known=known", "end=1")
    index = Path("separated/index.html").resolve()
    assert re.findall(r'class="tally.*>(.+)<', index.read_text("utf-8")) == [
        "2 jobs: 1 failed.",
        "1 recording: none failed.",
    ]
    assert len(set(links(index))) == 2 and all(links(report) == [index] for report in links(index))
    assert "<nav>" in links(index)[0].read_text("utf-8")


@pytest.mark.parametrize("method", METHODS)
def test_tensorboard_gets_the_same_tags_from_every_method(case, model_folder, method):
    if method in ("wiener", "basis_pursuit"):
        Path("truth/background.wav").rename("truth/low.wav")
        options, stem = (f"dictionaries={model_folder}",), "low"
    else:
        options, stem = ("known=known",), "known"
    assert not run("separate", "input=mix.wav", f"method={method}", "reference=truth", "end=1.5", *options)
    log = EventAccumulator(str(next(Path("outputs").rglob("*tfevents*")).parent)).Reload()
    tags = log.Tags()
    assert {"block_misfit/model", f"block_error/{stem}"} <= set(tags["histograms"])
    assert {"audio/input", f"audio/{stem}"} <= set(tags["audio"]) and f"spectrogram/{stem}" in tags["images"]
    assert any(tag.startswith("atoms/") for tag in tags["images"])
    assert any(tag.startswith("convergence/") for tag in tags["scalars"]) and log.PluginTagToContent("hparams")
