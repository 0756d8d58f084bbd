"""Fill TensorBoard's HParams tab: a row from each job, and the columns once for a whole sweep.

TensorBoard takes its columns from the first run that states any, so no job does. Until a sweep has ended, and for
single runs, it works them out from all the rows.
"""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2

from sepkit.reporting.board import Board, printable

FIELDS: dict[type, str] = {bool: "bool_value", float: "number_value", str: "string_value"}
TYPES = {bool: api_pb2.DATA_TYPE_BOOL, float: api_pb2.DATA_TYPE_FLOAT64, str: api_pb2.DATA_TYPE_STRING}


def _plain(value: Any, *, as_text: bool) -> bool | float | str:
    if as_text or not isinstance(value, int | float):
        return printable(str(value))
    return value if isinstance(value, bool) else float(value)


def _summary(tag: str, **content: Any) -> Summary:
    described = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(**content))
    return Summary(value=[Summary.Value(tag=tag, metadata=described)])


def write_row(
    board: Board,
    settings: Mapping[str, Any],
    figures: Mapping[str, float],
    *,
    failed: bool,
    texts: Collection[str] = (),
) -> None:
    """`texts` are the keys that take words as well as numbers. A column has one type, so theirs is text."""
    start = plugin_data_pb2.SessionStartInfo(start_time_secs=time.time())
    for key, value in settings.items():
        if value is not None:
            plain = _plain(value, as_text=key in texts)
            setattr(start.hparams[key], FIELDS[type(plain)], plain)
    end = plugin_data_pb2.SessionEndInfo(status=api_pb2.STATUS_FAILURE if failed else api_pb2.STATUS_SUCCESS)
    board.add(_summary(metadata.SESSION_START_INFO_TAG, session_start_info=start))
    board.add(_summary(metadata.SESSION_END_INFO_TAG, session_end_info=end))
    for name, figure in figures.items():
        if math.isfinite(figure):
            board.scalar(name, figure)


def write_columns(
    board: Board,
    jobs: Sequence[Mapping[str, Any]],
    swept: Sequence[str],
    figures: Sequence[str],
    texts: Collection[str] = (),
) -> None:
    """The keys of all jobs, led by those that were swept; and the figures of all."""
    experiment = api_pb2.Experiment()
    for key in dict.fromkeys([*swept, *(key for job in jobs for key in job)]):
        if values := {_plain(job[key], as_text=key in texts) for job in jobs if job.get(key) is not None}:
            column = experiment.hparam_infos.add(name=key, type=TYPES[type(next(iter(values)))], differs=key in swept)
            if column.type != api_pb2.DATA_TYPE_FLOAT64:
                column.domain_discrete.extend(sorted(values, key=str))
    for name in figures:
        experiment.metric_infos.add(name=api_pb2.MetricName(tag=printable(name)))
    board.add(_summary(metadata.EXPERIMENT_TAG, experiment=experiment))
