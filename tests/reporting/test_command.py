import shlex
from pathlib import Path

from sepkit.reporting.command import command_for
from tests.helpers import run, summary


def test_the_command_of_a_result_asks_for_that_very_result(case):
    Path("known/open.wav").rename("known/it's [1], ${a}.wav")
    keys = ("known_span={my\\ tick:[0.5,0.9]}", "denoise=true", "seed=3", "end=1.2", "method.variation=false")
    keys += ("export=known",)
    assert not run("separate", "input=mix.wav", "known=known", "reference=truth", *keys)
    folder = Path("separated/mix").resolve()
    before = summary(folder)
    assert not run("separate", *shlex.split(command_for(before, folder, folder.parent))[1:])
    after = summary(folder)
    assert after["config"]["overwrite"] and after["fingerprint"] == before["fingerprint"]
