"""Decode whatever FFmpeg can play to a temporary file, and read it back on the file's own timeline."""

import tempfile
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate, islice, pairwise
from typing import IO, BinaryIO

import av
import numpy as np
from av.container import InputContainer

from sepkit.errors import InputError, require
from sepkit.io.audio.packets import TrackReader
from sepkit.io.audio.parts import Part, split
from sepkit.io.audio.plain import Samples
from sepkit.io.audio.spans import Spans
from sepkit.io.audio.spool import Format, Spool
from sepkit.io.audio.timeline import CUT, NOTABLE_DRIFT_S, UNDECODABLE, Gap, affordable, first_few

SURE_SCORE = 50
"""Of FFmpeg's 100. Below it, tables of numbers pass for headerless audio."""
PROBED_PACKETS = 16


def _open(view: Spans, name: str = "", **options: str) -> InputContainer:
    view.name = name
    view.seek(0)
    # Given an open file and no protocols, FFmpeg cannot follow a playlist to anything else.
    return av.open(view, "r", options={"protocol_whitelist": "none", **options})


def open_by_content(view: Spans, suffix: str, **options: str) -> InputContainer:
    """The suffix counts only if the content leaves doubt, as that of a headerless format does."""
    name = f"audio{suffix}"
    with suppress(av.FFmpegError):
        container = _open(view, **options)
        if container.probe_score >= SURE_SCORE and container.format.name != "aac":
            return container
        if container.format.name == "aac":
            # Its parser numbers the bytes anew, which hides those that the demuxer skipped.
            options["fflags"] = "+noparse"
        name = "" if container.probe_score >= SURE_SCORE else name
        container.close()
    return _open(view, name, **options)


def has_audio_stream(file: BinaryIO, size: int) -> bool:
    with suppress(av.FFmpegError, ValueError), _open(Spans(file, [(0, size)])) as container:
        if container.probe_score > SURE_SCORE + 1:
            return bool(container.streams.audio)
        # A few sync words in a row are all that a bare stream shows, so it has to decode as well.
        # A program stream with few packets scores low, though its start codes leave no doubt.
        if (container.probe_score >= SURE_SCORE or container.format.name == "mpeg") and container.streams.audio:
            return bool(list(islice(container.decode(audio=0), PROBED_PACKETS)))
    return False


def decode(
    stack: ExitStack, file: BinaryIO, size: int, suffix: str, track: int, *, samples_stop: int | None = None
) -> Samples:
    """Decode one track of every recording in the file.

    Args:
        samples_stop: The byte at which a WAV's samples really end, if its header is wrong.
    """
    spool = Spool(stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
    parts = split(file, size) if samples_stop is None else [Part([(0, samples_stop)], unfinished=True)]
    options = {} if samples_stop is None else {"ignore_length": "1"}
    gaps, ignored, joins, refusals = list[Gap](), list[float](), list[float](), list[str]()
    n_tracks, drift_s = 0, 0.0
    for part in parts:
        joins.append(spool.seconds)
        try:
            with open_by_content(Spans(file, part.spans), suffix, **options) as container:
                n_tracks = max(n_tracks, len(container.streams.audio))
                _require_track(container, track)
                found = TrackReader(container, track, part, spool).read()
            gaps, ignored, drift_s = gaps + found[0], ignored + found[1], drift_s + found[2]
        except (av.FFmpegError, ValueError) as error:
            reason = f"cannot be read as audio or video ({getattr(error, 'strerror', error)})"
            refusals.append(str(error) if isinstance(error, InputError) else reason)
            spool.flush()
            gaps.append(Gap(spool.seconds, 0.0, UNDECODABLE))
    require(spool.seconds, refusals[0] if refusals else "the file holds no samples that can be decoded")

    target, store = spool.widest(), spool.file
    if any(stretch.format != target for stretch in spool.stretches):
        spool.convert(target, store := stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        spool.file.close()
    filled = _Filled(store, target, round(spool.seconds * target.rate), list(affordable(gaps, spool.seconds)))
    changes = [b.start_s for a, b in pairwise(spool.stretches) if a.format != b.format]
    notes = {
        f"the file has {n_tracks} audio tracks, counted from 0; only track {track} was read": n_tracks > 1,
        f"the file holds {len(parts)} recordings, which were joined {filled.name(joins[1:])}": joins[1:],
        f"the rate or the channels change {filled.name(changes)}; all was read as {target}": changes,
        f"the timestamps restart or stray {filled.name(ignored)}; the audio was kept in order, unbroken": ignored,
        f"the timestamps drift by {drift_s:+.3f} s; times count the samples": abs(drift_s) > NOTABLE_DRIFT_S,
    }
    warnings = [note for note, holds in notes.items() if holds]
    return Samples(target.rate, len(target.channels), filled.length, filled.read, warnings, filled.gaps)


def _require_track(container: InputContainer, track: int) -> None:
    tracks = container.streams.audio
    require(tracks, "the file has no audio track")
    require(0 <= track < len(tracks), f"track is {track}, but the file has {len(tracks)} audio tracks, counted from 0")
    require(tracks[track].codec_context, "cannot be read as audio or video (there is no decoder for its audio)")


class _Filled:
    """Decoded samples with silence in their gaps. The silence is never written."""

    def __init__(self, file: IO[bytes], form: Format, held: int, gaps: Sequence[Gap]) -> None:
        self.file, self.rate, self.width = file, form.rate, len(form.channels)
        gaps = sorted(gaps, key=lambda gap: (gap.start_s, gap.cause != CUT))
        # Piece k is the stored samples edges[k] to edges[k + 1], moved later by shifts[k].
        self.edges = [0, *(min(held, round(gap.start_s * self.rate)) for gap in gaps), held]
        self.shifts = [0, *accumulate(round(gap.duration_s * self.rate) * (gap.cause != CUT) for gap in gaps)]
        self.starts = [edge + shift for edge, shift in zip(self.edges, self.shifts, strict=False)]
        self.length = held + self.shifts[-1]
        self.gaps = [
            Gap((edge + shift) / self.rate, round(gap.duration_s * self.rate) / self.rate, gap.cause)
            for gap, edge, shift in zip(gaps, self.edges[1:], self.shifts, strict=False)
        ]

    def name(self, stored_s: Sequence[float]) -> str:
        """The first few of these places in the stored samples, as times in the recording."""
        pieces = (bisect_right(self.edges, at_s * self.rate, hi=len(self.shifts)) - 1 for at_s in stored_s)
        return first_few([f"at {s + self.shifts[k] / self.rate:.3f} s" for s, k in zip(stored_s, pieces, strict=True)])

    def read(self, start: int, stop: int) -> np.ndarray:
        samples = np.zeros((stop - start, self.width), "f4")
        for k in range(max(0, bisect_right(self.starts, start) - 1), bisect_right(self.starts, stop)):
            first, last = max(start, self.starts[k]), min(stop, self.edges[k + 1] + self.shifts[k])
            if first < last:
                self.file.seek(4 * self.width * (first - self.shifts[k]))
                self.file.readinto(samples[first - start : last - start].data)  # type: ignore[attr-defined]
        return samples
