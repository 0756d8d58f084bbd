"""The slowest ways to separate three talkers, against the clock, through the Python API."""

import torch
from common import MIXING, mean_snr, sources_of, speech, timed

import sepkit

RATE, TRAINING_S, TEST_S = 16_000, 30, 20
HEADER = ("three talkers, 20 s at 16 kHz", "seconds", "times real time", "target", "mean SNR, dB")


def rows(options):
    voices = torch.stack([speech(options, k, RATE, TRAINING_S + TEST_S) for k in range(3)])
    heard, truth = voices[:, : TRAINING_S * RATE], 0.05 * voices[:, TRAINING_S * RATE :]
    stereo, mono = MIXING["3 from 2"].to(truth), truth.new_ones(1, 3)
    small, default = (
        {str(k): sepkit.train(voice, RATE, **settings) for k, voice in enumerate(heard)}
        for settings in ({"n_atoms": 200}, {})
    )
    for work, method, mixing, models, target in (
        ("`basis_pursuit`, two channels, 200 atoms each", "basis_pursuit", stereo, small, 4),
        ("`basis_pursuit`, two channels, default dictionaries", "basis_pursuit", stereo, default, 4),
        ("`wiener`, one channel, default dictionaries", "wiener", mono, default, 8),
    ):
        seconds, result = timed(
            lambda: sepkit.separate(mixing @ truth, RATE, dictionaries=models, mixing=mixing, method=method), 2
        )
        verdict = "" if target is None else f"{target}×" + " **missed**" * (TEST_S / seconds < target)
        yield work, f"{seconds:.2f}", f"{TEST_S / seconds:.1f}×", verdict, f"{mean_snr(truth, sources_of(result)):.1f}"
