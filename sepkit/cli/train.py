"""The train command."""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor
from tqdm import tqdm

from sepkit import __version__
from sepkit.cli import demo
from sepkit.cli.arguments import paths
from sepkit.cli.config import Train
from sepkit.cli.inputs import listed, mixing_of, models_of
from sepkit.cli.launch import Run, Verdict, launch, log, run_job
from sepkit.dictionaries.finetuning import Finetuning, Trial
from sepkit.dictionaries.learner import Progress
from sepkit.dictionaries.library import Library, Training, unexplained, utterances_of
from sepkit.dictionaries.source_model import SourceModel
from sepkit.dsp.recording import Recording
from sepkit.dsp.tensors import generator, shuffled
from sepkit.errors import InputError, require, require_seed
from sepkit.io import audio, models
from sepkit.io.files import about, sha256
from sepkit.io.known import read_examples
from sepkit.pipeline.machine import choose_device
from sepkit.pipeline.request import check_layout, choose_solver
from sepkit.pulses.examples.reading import read
from sepkit.reporting.board import atom_sheet, log_histogram, pruning_curve

CHECKPOINT_S = 1.0
MOST_FILES = 400
"""Of a larger collection, this many are drawn; they already hold more audio than is learned from."""


def fingerprint_of(files: Iterable[Path], *settings: Any) -> str:
    described = [__version__, [sha256(path) for path in files], settings]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def finished(path: Path, kind: str, fingerprint: str, *, overwrite: bool) -> dict[str, Any] | None:
    """The facts of the file at `path` if it is this very result. Raises if another file is in the way."""
    if not path.exists():
        return None
    try:
        with models.opened(path) as (_, facts):
            same = facts["kind"] == kind and facts.get("fingerprint") == fingerprint
    except InputError as error:
        raise InputError(f"output: {error}; it is left alone, so move it or choose another output") from None
    if overwrite:
        return None
    other = "comes from other audio, other settings or another version"
    require(same, f"output: {path} exists, and {other}; give overwrite=true to replace it")
    log.info("%s was already made from this audio with these settings.", path)
    return facts


def model_path(run: Run, default: str) -> Path:
    path = Path(os.path.abspath(Path(run.config["output"] or f"models/{default}{models.SUFFIX}").expanduser()))
    require(
        path.suffix.lower() == models.SUFFIX and not path.is_dir(),
        f"output is {path}, but must name a {models.SUFFIX} file",
    )
    return path.parent / run.name / path.name if run.name else path


def audio_files(named: list[Path], seed: int) -> list[Path]:
    files = listed(named, audio.holds_audio, "input")
    return [
        files[k]
        for k in sorted(shuffled(len(files), generator(seed), torch.empty(0, device="cpu"))[:MOST_FILES].tolist())
    ]


def read_utterances(files: list[Path], device: torch.device) -> tuple[list[Tensor], int]:
    """Each file gives an equal share, so that no more than one is open or whole in memory."""
    recordings = []
    for path in files:
        with about(path), audio.open_audio(path, device) as file:
            check_layout("the audio", file.recording.rate, file.recording.n_channels)
            for warning in file.warnings:
                log.warning("%s: %s", path, warning)
            share = max(4.0, 400 / len(files))
            recordings.append(Recording.of(file.recording.sample(share, pieces=round(share / 4)), file.recording.rate))
    return utterances_of(recordings)


def watched(run: Run, steps: Iterator[Progress], first: int, total: int) -> Iterator[Progress]:
    for progress in tqdm(steps, initial=first, total=total, unit="step", leave=False, disable=None):
        run.board.scalar("convergence/loss", float(progress.loss), progress.step)
        if progress.step % (1 + total // 20) == 0:
            run.board.add(log_histogram("block_error/training", progress.errors), progress.step)
        yield progress


@dataclass
class Checkpoint:
    """A learner's tensors, saved now and then so that the same command can carry on."""

    path: Path
    fingerprint: str
    saved: float = field(default_factory=time.monotonic)

    def load(self) -> tuple[dict[str, Tensor], int] | None:
        with suppress(InputError), models.opened(self.path, "checkpoint") as (tensors, facts):
            if facts["fingerprint"] == self.fingerprint:
                log.info("Resuming at step %d.", facts["step"])
                return tensors, facts["step"]
        return None

    def keep(self, tensors: dict[str, Tensor], step: int) -> None:
        if time.monotonic() - self.saved > CHECKPOINT_S:
            models.write(self.path, "checkpoint", tensors, fingerprint=self.fingerprint, step=step)
            self.saved = time.monotonic()


def training_of(config: dict[str, Any]) -> Training:
    return Training(**{x.name: config[x.name] for x in fields(Training)})


def show_model(run: Run, model: SourceModel, curve: dict[str, Any]) -> None:
    """The charts that a model's file holds all that is needed for."""
    for size, error in zip(curve["sizes"], curve["errors"], strict=True):
        run.board.scalar("pruning/held-out error against atoms", error, size)
    (plot := pruning_curve(curve["sizes"], curve["errors"], len(model.atoms))).save(run.folder / "pruning.png")
    run.board.picture("pruning/curve", plot)
    run.board.picture("atoms/kept", atom_sheet(model.atoms))


def train_source(run: Run) -> Verdict:
    config, named = run.config, paths(run.config["input"])
    settings, seed = training_of(config), config["seed"]
    files = audio_files(named, seed) if named else demo.speaker_files(config["scene"]["speaker"])
    path = model_path(run, named[0].resolve().stem if named else "example")
    fingerprint = fingerprint_of(files, asdict(settings), config["solver"], seed)
    if facts := finished(path, "source", fingerprint, overwrite=config["overwrite"]):
        show_model(run, models.load_model(path), facts["pruning"])
        return Verdict(facts["figures"], path.parent)
    device = choose_device(config["device"])
    library = Library.of(*read_utterances(files, device), settings, seed)
    state, checkpoint = library.first_state(), Checkpoint(path.with_name(f".{path.name}.checkpoint"), fingerprint)
    if saved := checkpoint.load():
        state = type(state)(**{name: x.to(device) for name, x in saved[0].items()}, step=saved[1])
    for _ in watched(
        run, library.learn(state, choose_solver(config["solver"], learning=True)), state.step, settings.steps
    ):
        checkpoint.keep({name: x for name, x in vars(state).items() if name != "step"}, state.step)
    reduction = library.reduce(state.atoms)
    model = library.model(reduction)
    errors, codes = unexplained(library.held_out, model.atoms)
    figures = {"held_out_error": float(errors.mean()), "atoms_kept": len(model.atoms)}
    curve = {"sizes": reduction.sizes, "errors": reduction.errors}
    models.save_model(
        model, path, settings=asdict(settings), seed=seed, fingerprint=fingerprint, figures=figures, pruning=curve
    )
    checkpoint.path.unlink(missing_ok=True)

    show_model(run, model, curve)
    run.board.histogram("atom_usage/share of held-out frames", (codes != 0).float().mean(0))
    run.board.add(log_histogram("block_error/held out", errors))
    log.info(
        "Kept %d of %d atoms; held-out error %.4f.", len(model.atoms), len(reduction.atoms), figures["held_out_error"]
    )
    log.info("Model: %s\nPruning curve: %s", path, run.folder / "pruning.png")
    return Verdict(figures, path.parent)


def train_templates(run: Run) -> Verdict:
    require(run.config["input"], "task=templates needs input: examples of the repeating sound")
    files = listed(paths(run.config["input"]), audio.holds_audio, "input")
    path, fingerprint = model_path(run, "templates"), fingerprint_of(files, [x.stem for x in files])
    if facts := finished(path, "templates", fingerprint, overwrite=run.config["overwrite"]):
        return Verdict(facts["figures"], path.parent)
    readings = [read(example) for file in files for example in read_examples(file, file.stem)]
    left = [(x.audio - x.templates.render(x.pulses, len(x.audio))[0]).norm() / x.audio.norm() for x in readings]
    figures = {
        "error": float(torch.stack(left).square().mean()),
        "templates": sum(len(x.templates.names) for x in readings),
    }
    models.save_templates(readings, path, fingerprint=fingerprint, figures=figures)
    for k, reading in enumerate(readings, 1):
        run.board.picture(f"atoms/templates/{k}", atom_sheet(reading.templates.waves[:, 0]))
    log.info("%d templates from %d pulses: %s", figures["templates"], sum(len(x.pulses) for x in readings), path)
    return Verdict(figures, path.parent)


def finetune(run: Run) -> Verdict:
    config, inputs, device = run.config, paths(run.config["input"]), choose_device(run.config["device"])
    (named, model_files), settings = models_of(config["dictionaries"]), Finetuning(**config["finetune"])
    counts = f"finetune needs two or more dictionaries and one input for each, not {len(named)} and {len(inputs)}"
    require(2 <= len(named) == len(inputs), counts)
    mixing = mixing_of(config["mixing"] or [[1.0] * len(named)], list(named))
    assert mixing is not None
    require(
        mixing.shape[1] == len(named) and mixing.any(0).all(),
        f"mixing needs {len(named)} columns, none of zeros, and has {mixing.shape[1]}",
    )
    folder = Path(os.path.abspath(Path(config["output"] or "models/finetuned").expanduser())) / (run.name or "")
    files = [audio_files([path], config["seed"]) for path in inputs]
    fingerprint = fingerprint_of(
        [*model_files, *(path for own in files for path in own)], asdict(settings), mixing.tolist(), config["seed"]
    )
    targets = [folder / f"{name}{models.SUFFIX}" for name in named]
    done = [finished(path, "source", fingerprint, overwrite=config["overwrite"]) for path in targets]
    if all(done) and done[0]:
        return Verdict(done[0]["figures"], folder)

    heard = [(torch.cat(pieces), rate) for pieces, rate in (read_utterances(own, device) for own in files)]
    trial = Trial.of(list(named.values()), heard, mixing.to(device), settings)
    tuner, before, checkpoint = trial.tuner, trial.before, Checkpoint(folder / ".finetune.checkpoint", fingerprint)
    if saved := checkpoint.load():
        tuner.restore(*saved)
    for _ in watched(run, tuner.learn(trial.heard, config["seed"]), tuner.step, settings.steps):
        checkpoint.keep(tuner.state(), tuner.step)
    best, after = trial.verdict()
    log.info("SNR on held-out mixtures: %.2f dB before, %.2f dB after (%+.2f dB).", before, after, after - before)
    if after < before:
        log.info("Tuning did not help, so the models are saved as they were.")
    figures = {"held_out_error": 10 ** (-max(before, after) / 10), "snr_gain_db": after - before}
    for name, path, model in zip(named, targets, best, strict=True):
        models.save_model(model, path, settings=asdict(settings), fingerprint=fingerprint, figures=figures)
        run.board.picture(f"atoms/{name}", atom_sheet(model.atoms))
    checkpoint.path.unlink(missing_ok=True)
    log.info("Models: %s", folder)
    return Verdict(figures, folder)


TASKS = {"source": train_source, "templates": train_templates, "finetune": finetune}


def check(config: dict[str, Any], optimising: bool = False) -> None:
    """Refuse a job for its settings."""
    require(config["task"] in TASKS, f"task is {config['task']}, but must be one of {', '.join(TASKS)}")
    require_seed(config["seed"])
    training_of(config)
    Finetuning(**config["finetune"])


def work(run: Run) -> Verdict:
    check(run.config)
    return TASKS[run.config["task"]](run)


def task(config: DictConfig) -> float:
    return run_job(work, config)


def main() -> None:
    launch(task, "train", Train)
