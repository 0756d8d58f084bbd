"""Real browsers, which open the pages from the disk as a user's would."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from selenium import webdriver

CHROMIUM_FLAGS = (
    "headless",
    "disable-gpu",
    "disable-quic",
    "no-first-run",
    "disable-background-networking",
    "disable-component-update",
    "disable-sync",
    "mute-audio",
)


def programs(*choices):
    found = [next(filter(None, map(shutil.which, names.split())), None) for names in choices]
    if not all(found):
        pytest.skip(f"needs {' and '.join(names.split()[0] for names in choices)} on the PATH")
    return found


def chromium(downloads):
    options = webdriver.ChromeOptions()
    options.binary_location, driver = programs("chromium", "chromedriver")
    for flag in (*CHROMIUM_FLAGS, *["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


@contextmanager
def sound_server():
    """The environment for a sound output that goes nowhere. With none at all, Firefox never starts to play."""
    if not shutil.which("pulseaudio"):
        yield {}
        return
    with tempfile.TemporaryDirectory() as home:
        modules = ["module-null-sink norewinds=1", f"module-native-protocol-unix socket={home}/socket auth-anonymous=1"]
        words = ["pulseaudio", "-n", "--exit-idle-time=-1", "--use-pid-file=no", *(f"--load={x}" for x in modules)]
        environment = {"PATH": os.environ["PATH"], "HOME": home, "XDG_RUNTIME_DIR": home}
        with subprocess.Popen(words, env=environment, stderr=subprocess.DEVNULL) as server:
            try:
                yield {"PULSE_SERVER": f"unix:{home}/socket"}
            finally:
                server.terminate()


@contextmanager
def firefox(downloads):
    options = webdriver.FirefoxOptions()
    options.binary_location, driver = programs("firefox firefox-esr", "geckodriver")
    options.add_argument("-headless")
    preferences = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(downloads),
        "browser.download.alwaysOpenPanel": False,
        "media.volume_scale": "0.0",
        "layout.css.prefers-color-scheme.content-override": 0,  # dark
    }
    for name, value in preferences.items():
        options.set_preference(name, value)
    with sound_server() as sound:
        service = webdriver.FirefoxService(driver, env=os.environ | sound)
        with webdriver.Firefox(options, service) as browser:
            browser.deaf = not sound
            yield browser


@pytest.fixture(scope="package", params=[chromium, firefox])
def browser(request, tmp_path_factory):
    downloads = Path(tmp_path_factory.mktemp("downloads"))
    with request.param(downloads) as driver:
        driver.downloads = downloads
        driver.set_window_size(1280, 1000)
        yield driver
