"""The parts of `speed.py`. Each has a `HEADER` and yields its `rows`; this module holds what they share."""

import numpy as np
import spams
import torch
from common import speakers, speech

from sepkit import scenes
from sepkit.dictionaries import fixed
from sepkit.dsp.tensors import unit

THREADS = torch.get_num_threads()
HEADER = ("work", "sepkit", "peer", "its time", "lead", "target", "accuracy")


def duration(seconds):
    scale, name = (1, "s") if seconds >= 1 else (1e3, "ms")
    return f"{seconds * scale:.3g} {name}" if seconds < 999 else f"{seconds:.0f} s"


def race(work, ours, peer, theirs, target, accuracy=""):
    """A row. `target` is the lead that is aimed at, if any."""
    lead = theirs / ours
    verdict = "" if target is None else f"{target:g}×" + " **missed**" * (lead < target)
    return (
        work,
        duration(ours),
        peer,
        duration(theirs),
        f"{lead:.3g}×" if lead < 999 else f"{lead:.0f}×",
        verdict,
        accuracy,
    )


def aim(options, cpu, cuda=None):
    return cpu if torch.device(options.device).type == "cpu" else cuda


def voices(options):
    """Which speakers to time. A GPU's batches are larger, so two will do."""
    return range(len(speakers(options)))[: aim(options, None, 2)]


def columns(rows):
    return np.asfortranarray(rows.cpu().numpy().T)


def objective(frames, atoms, codes, penalty):
    codes = torch.as_tensor(codes).to(frames.device, torch.float64)
    return float((frames - codes @ atoms.double()).square().sum() / 2 + penalty * codes.abs().sum())


def spams_lasso(frames, atoms, penalty):
    """On `columns`; the codes come back as a sparse matrix of columns."""
    return spams.lasso(frames, D=atoms, lambda1=penalty, mode=2, numThreads=THREADS)


def spams_atoms(frames, n_atoms, penalty=0.075, steps=60, batch=512):
    atoms = spams.trainDL(
        columns(frames),
        K=n_atoms,
        lambda1=penalty,
        iter=steps,
        batchsize=batch,
        numThreads=THREADS,
        verbose=False,
    )
    return torch.tensor(atoms.T).to(frames).contiguous()


def unit_frames(audio, size=64):
    frames = audio.unfold(0, size, size // 8)
    return unit(frames[frames.norm(dim=1) > 0.1 * frames.norm(dim=1).mean()])


def pulse_problem(options, count=2000):
    """Frames of the semi-blind MCA paper's scene, and its 40 shifted pulses beside the DCT."""
    scene = scenes.paper_scene(speech(options, 0, scenes.PAPER_RATE, count * 400 / scenes.PAPER_RATE))
    waves = torch.stack(list(scene.examples.values()))[:, None]
    shifted = unit(fixed.shifts(waves, torch.arange(2, 22, device=waves.device), 400).flatten(0, 1))
    return scene.mixture.view(-1, 400), torch.cat([shifted, fixed.dct(400, waves)])


def learned_problem(audio, size=64, n_atoms=256):
    """Half-overlapped frames, and atoms that SPAMS learned from them."""
    return audio.unfold(0, size, size // 2).contiguous(), spams_atoms(unit_frames(audio, size), n_atoms)


def median_and_worst(rows):
    """Two of the speakers' rows, by their lead."""
    ranked = sorted(rows, key=lambda row: float(row[4].rstrip("×")))
    for name, row in (("median", ranked[(len(ranked) - 1) // 2]), ("worst", ranked[0])):
        yield f"{row[0]}, {name} speaker", *row[1:]
