"""Use a page as a person would, and listen to what it sends to the loudspeaker."""

from pathlib import Path

import numpy as np
import pytest
from scipy.signal import correlate
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

TAP = """
const connect = AudioNode.prototype.connect;
AudioNode.prototype.connect = function (target) {
  if (target !== this.context.destination) return connect.call(this, target);
  window.tap ??= new AnalyserNode(this.context, {fftSize: 512});
  connect.call(window.tap, target);
  return connect.call(this, window.tap);
};
"""
LISTEN = """
const done = arguments[0], samples = new Float32Array(512), began = window.tap.context.currentTime;
(function wait() {
  if (window.tap.context.currentTime < began + 0.17) return setTimeout(wait, 10);
  window.tap.getFloatTimeDomainData(samples);
  done([...samples]);
})();
"""


class Page:
    def __init__(self, browser, path):
        self.browser = browser
        browser.get(Path(path).resolve().as_uri())
        browser.execute_script(TAP)
        self.settled()

    def until(self, condition):
        return WebDriverWait(self.browser, 20, 0.02).until(lambda _: condition())

    def settled(self):
        self.until(lambda: not self.all("[aria-busy=true]"))
        return self

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def text(self, selector):
        return self.one(selector).text

    def click(self, selector, along=None):
        target = self.one(selector)
        if along is None:
            target.click()
        else:
            self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", target)
            across = round((along - 0.5) * target.size["width"])
            ActionChains(self.browser, 0).move_to_element_with_offset(target, across, 0).click().perform()
        return self.settled()

    def press(self, *keys):
        ActionChains(self.browser, 0).send_keys(*keys).perform()
        return self.settled()

    def type(self, selector, text):
        self.browser.execute_script("arguments[0].focus(); arguments[0].select()", self.one(selector))
        return self.press(text, Keys.TAB)

    @property
    def cursor(self):
        return float(self.one("#timeline").get_attribute("aria-valuenow"))

    def hears(self, signal, rate):
        """The time in the signal that is sounding, and its gain. Fails if the sound is not from this signal."""
        if getattr(self.browser, "deaf", False):
            pytest.skip("Firefox needs pulseaudio to play")
        for _ in range(2):  # the first may straddle the end of a loop
            heard = np.array(self.browser.execute_async_script(LISTEN))
            sums = np.concatenate([[0], np.cumsum(signal**2)])
            energies = np.maximum(sums[len(heard) :] - sums[: -len(heard)], 1e-9 * sums[-1])
            start = int((correlate(signal, heard, "valid") / np.sqrt(energies)).argmax())
            true = signal[start : start + len(heard)]
            gain = heard @ true / (true @ true)
            if np.sum((heard - gain * true) ** 2) < 1e-3 * (heard @ heard):
                return start / rate, gain
        raise AssertionError("something else is playing")
