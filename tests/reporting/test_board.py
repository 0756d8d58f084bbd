"""What TensorBoard itself makes of the logs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard import context
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups
from tensorboard.util.tensor_util import make_ndarray

from sepkit.reporting.board import log_histogram
from tests.helpers import run, summary, table


def logs(folder):
    found = plugin_event_multiplexer.EventMultiplexer(tensor_size_guidance={"histograms": 0, "scalars": 0, "text": 0})
    return found.AddRunsFromDirectory(str(folder)).Reload()


def series(log, name, tag):
    return [make_ndarray(x.tensor_proto) for x in log.Tensors(name, tag)]


def hparams(folder):
    """The tab's columns, and its rows."""
    provider = data_provider.MultiplexerDataProvider(logs(folder), str(folder))
    backend, request = backend_context.Context(base_plugin.TBContext(data_provider=provider)), context.RequestContext()
    columns = backend.experiment_from_metadata(request, "", True, backend.hparams_metadata(request, ""), None)
    wanted = api_pb2.ListSessionGroupsRequest(slice_size=99, allowed_statuses=api_pb2.Status.values())
    wanted.col_params.add(hparam=columns.hparam_infos[0].name, order=api_pb2.ORDER_ASC)
    return columns, list_session_groups.Handler(request, backend, "", wanted).run().session_groups


def test_a_sweeps_runs_are_named_and_hparams_leads_with_what_was_swept(case):
    assert "absent.wav" in run(
        "separate", "-m", "input=absent.wav,mix.wav", "method=pulse,mca_dct", "known=known", "reference=truth", "end=1"
    )
    columns, rows = hparams(next(Path("multirun").glob("*/*")))
    names = [x.name for x in columns.hparam_infos]
    assert set(names[:2]) == {"input", "method.name"} and {"method.variation", "method.frame_s"} <= set(names)
    scores = {x.name: {y.name.tag: y.value for y in x.metric_values}.get("snr_db") for x in rows}
    assert scores.pop("0/method=pulse,end=1,input=absent.wav,known=known,reference=truth") is None
    ranked = [float(x["snr_db"]) for x in table("separated/sweep.csv")[:2]]
    assert sorted(filter(None, scores.values()), reverse=True) == pytest.approx(ranked, abs=1e-3)


def test_a_key_may_be_swept_over_words_and_numbers(case):
    assert not run("train", "-m", "frame_s=0.004", "steps=2", "n_exemplars=20", "n_atoms=auto,8")
    columns, rows = hparams(next(Path("multirun").glob("*/*")))
    assert columns.hparam_infos[0].name == "n_atoms" and [x.hparams["n_atoms"].string_value for x in rows] == [
        "8",
        "auto",
    ]


def test_a_kept_batch_shows_what_it_showed_when_it_was_made_by_file(case):
    Path("in/day").mkdir(parents=True)
    for name in ("a", "day/b"):
        shutil.copy("mix.wav", f"in/{name}.wav")
    for _ in range(2):
        assert not run("separate", "input=in", "known=known", "reference=truth", "end=1", "workers=1")
    log = logs("outputs")
    made, kept = sorted(log.Runs())
    tags = log.Runs()[made]["tensors"]
    assert {"block_error/known/a", "audio/input/day/b"} <= set(tags) and tags == log.Runs()[kept]["tensors"]
    for tag in ("block_error/known/day/b", "snr_db/background/a", "seconds"):
        np.testing.assert_array_equal(series(log, made, tag), series(log, kept, tag))
    times = [summary(f"separated/{name}")["timing"]["total_s"] for name in ("a", "day/b")]
    assert series(log, kept, "seconds") == [pytest.approx(sum(times))]


def test_pulse_has_a_named_step_for_each_stage_on_common_bins(case):
    assert not run("separate", "scene.kind=room", "scene.speed=0.3", "scene.seconds=2")
    log = logs("outputs")
    (name,) = log.Runs()
    stages = [x.item().decode() for x in series(log, name, "stage/text_summary")]
    assert stages == ["nothing removed", "what the pulses share", "and what varies", "result"]
    quality, steps = series(log, name, "snr_db/background"), series(log, name, "block_error/background")
    assert quality[0] + 5 < quality[1] != quality[2] == pytest.approx(quality[3], abs=1e-3)
    assert all(np.array_equal(x[:, :2], steps[0][:, :2]) for x in steps + series(log, name, "block_misfit/model"))


def test_errors_fall_in_the_bins_of_their_logarithms():
    bins = log_histogram("errors", torch.tensor([0, 1.1e-5, 1.2e-5, 1.1e-2, 7, torch.nan])).value[0].histo
    counted = {round(edge, 1): count for edge, count in zip(bins.bucket_limit, bins.bucket, strict=True) if count}
    assert counted == {-8.9: 1, -4.9: 2, -1.9: 1, 0: 1}
