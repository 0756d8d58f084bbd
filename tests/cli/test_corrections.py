import hashlib
import shutil
from pathlib import Path

import pytest

from tests.helpers import read, run, snr, summary, table

MIX, RESULT = ("input=mix.wav", "known=known"), Path("separated/mix")


def pulses(folder):
    return [(pytest.approx(float(x["time_s"]), abs=1e-4), x["template"]) for x in table(Path(folder, "events.csv"))]


def typed(case, path, rows=slice(None)):
    names, times = list(case.examples), case.onsets_s.tolist()
    lines = [f"{time:.3f},{names[kind]}" for time, kind in zip(times, case.kinds, strict=True)][rows]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(["time_s,template", *lines]))


def test_a_results_own_table_is_edited_in_place_obeyed_and_never_lost(case):
    assert not run("separate", *MIX) and {x["given"] for x in table(RESULT / "events.csv")} == {"0"}
    edited = b"".join((RESULT / "events.csv").read_bytes().splitlines(keepends=True)[:11])
    (RESULT / "events.csv").write_bytes(edited)
    assert "overwrite=true" in run("separate", *MIX, f"events={RESULT}/events.csv")
    assert not run("separate", *MIX, f"events={RESULT}/events.csv", "overwrite=true")
    assert [x["given"] for x in table(RESULT / "events.csv")] == 10 * ["1"]
    assert [x["pulses"] for x in table(RESULT / "bursts.csv")] == ["10"]
    record = summary(RESULT)["events"]
    assert (RESULT / record["copy"]).read_bytes() == edited and record["sha256"] == hashlib.sha256(edited).hexdigest()
    assert not run("separate", *MIX, f"events={RESULT / record['copy']}")  # the same table, so the result is kept
    shutil.rmtree(RESULT / "earlier-1")
    typed(case, RESULT / "mine.csv", slice(3))
    assert not run("separate", *MIX, f"events={RESULT}/mine.csv", "overwrite=true")
    assert (RESULT / "mine.csv").exists() and (RESULT / "earlier-1" / record["copy"]).read_bytes() == edited


def test_a_results_labels_stand_for_their_pulses_and_can_be_edited(case):
    assert not run("separate", *MIX)
    assert not run("separate", *MIX, f"events={RESULT}/labels.txt", "output=same")
    assert pulses("same/mix") == [(float(x["time_s"]), x["template"]) for x in table(RESULT / "events.csv")]
    first, second, third = case.onsets_s[[0, 4, 7]].tolist()
    Path("mine.txt").write_text(f"{first - 0.02}\t{second + 0.02}\tloaded\n{third - 0.01}\t{third + 0.01}\topen\n")
    assert not run("separate", *MIX, "events=mine.txt", "output=mine")
    assert pulses("mine/mix") == [(x, "loaded") for x in case.onsets_s[:5].tolist()] + [(third, "open")]
    Path("mine.txt").write_text("0.0\t0.3\topen\n")
    assert "row 1: no pulse is detected in this region" in run("separate", *MIX, "events=mine.txt", "output=no")
    Path("mine.txt").write_text("0.5\t1\topen\n0.9\t2\tloaded\n")
    assert "rows 1 and 2 are regions that overlap" in run("separate", *MIX, "events=mine.txt", "output=no")


def test_times_are_on_the_files_timeline_whatever_range_is_separated(case):
    typed(case, "all.csv")
    assert not run("separate", *MIX, "events=all.csv", "start=1", "end=2")
    inside = case.onsets_s[(case.onsets_s >= 1) & (case.onsets_s < 2)]
    assert [time for time, _ in pulses(RESULT)] == inside.tolist()
    assert snr(case.background[16_400:31_600], read(RESULT / "background.wav")[400:-400]) > 30
    assert f"{len(case.onsets_s) - len(inside)} of the table's" in summary(RESULT)["warnings"][0]


def test_a_batch_takes_a_folder_of_tables_and_searches_the_inputs_that_have_none(case):
    for name in ("a", "day/b", "day/c"):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("mix.wav", f"in/{name}.wav")
    typed(case, "fixes/a.csv", slice(4))
    typed(case, "fixes/day/b/events.csv", slice(6))
    batch = ("input=in", "known=known", "workers=1")
    assert "give a folder" in run("separate", *batch, "events=fixes/a.csv")
    assert "holds no table" in run("separate", *batch, "events=truth")
    assert "does not exist" in run("separate", *batch, "events=nowhere")
    assert not run("separate", *batch, "events=fixes")
    assert [summary(f"separated/{x}")["pulses"] for x in ("a", "day/b", "day/c")] == [4, 6, len(case.onsets_s)]
