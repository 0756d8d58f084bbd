import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sepkit.methods import METHODS
from tests.helpers import run, table

MARKUP = "<img src=x onerror=alert(1)> & #1"


@pytest.fixture
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (
        "headless",
        "disable-gpu",
        "disable-quic",
        "no-first-run",
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
    ):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_the_index_leads_to_a_report_that_plays_draws_and_shows_names_as_text(case, browser):
    shutil.copy("mix.wav", f"{MARKUP}.wav")
    Path("known/open.wav").rename("known/<b>open.wav")
    assert not run("separate", f"input=[mix.wav,{MARKUP}.wav]", "known=known", "reference=truth")
    browser.get(Path("separated/index.html").resolve().as_uri())
    browser.find_element(By.LINK_TEXT, f"{MARKUP}.wav").click()
    assert browser.find_element(By.TAG_NAME, "h1").text == f"{MARKUP}.wav"
    durations = "return [...document.querySelectorAll('audio')].map(x => x.duration)"
    WebDriverWait(browser, 20).until(lambda _: browser.execute_script(durations) == [3, 3, 3])
    assert browser.execute_script("return [...document.images].map(x => x.naturalWidth)") == [960] * 3
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert len({x.get_attribute("stroke") for x in browser.find_elements(By.CSS_SELECTOR, ".timeline path")}) == 2
    cells = [x.text for x in browser.find_elements(By.CSS_SELECTOR, "#bursts td")]
    assert cells[3] == table("separated/mix/bursts.csv")[0]["pulses"]
    assert {"<b>open, as given", "<b>open, as adapted"} <= {
        x.text.split(" (")[0] for x in browser.find_elements(By.TAG_NAME, "figcaption")
    }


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
