"""Semi-blind morphological component analysis: Algorithm 1 of Rambhatla and Haupt (2013)."""

from dataclasses import dataclass, replace

from torch import Tensor

from sepkit.dictionaries import fixed
from sepkit.dictionaries.learner import first_atoms, minibatches
from sepkit.dictionaries.online import OnlineState, learn_online
from sepkit.dsp.recording import Recording
from sepkit.errors import require
from sepkit.methods.papers import mca
from sepkit.methods.papers.pulse_frames import Cut, FrameCutter, FrameSettings
from sepkit.methods.protocol import Blocks, Given, Notes, Parts
from sepkit.solvers import Prepared, omp

STARTS = ("whitened", "omp", "lasso")


@dataclass(frozen=True)
class Sbmca(FrameSettings):
    """Alternate between learning the background's dictionary and coding in both dictionaries.

    Penalties are against ½‖misfit‖², so the paper's λ is twice each. By default they are set from the level.

    Attributes:
        start: `whitened`, the pulse detector's own fit; `omp`, the paper's MCA-DCT and one OMP step, which
            the grid uses in place of `whitened`; or `lasso`, eq. 7.
        start_penalty: λ1, of the start.
        learning_penalty: λ2, of the dictionary learning stage.
        penalty: λ3, of the coefficient update.
        n_atoms: In the background's dictionary.
        learning_steps: Minibatches in each dictionary learning stage.
        max_iter: Most rounds of the two stages.
        tol: Stop when a round changes the source by less than this share of its norm.
        wiener: Under `denoise`, refine the background with a Wiener filter.
    """

    start: str = "whitened"
    start_penalty: float | None = None
    learning_penalty: float | None = None
    penalty: float | None = None
    n_atoms: int = 400
    learning_steps: int = 4
    max_iter: int = 5
    tol: float = 0.01
    wiener: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.start in STARTS, f"method.start is {self.start}, but must be one of {', '.join(STARTS)}")

    def _start_atoms(self, cutter: FrameCutter) -> Prepared | None:
        if self.start == "whitened" and not self.grid:
            return None
        if self.start == "lasso":
            return Prepared(cutter.atoms)
        return mca.joined(cutter.atoms, mca.per_channel(fixed.dct(cutter.size, cutter.atoms), cutter))

    def fit(self, recording: Recording, given: Given) -> FittedSbmca:
        cutter = mca.cutter_with_atoms(self, recording, given)
        sample = recording.sample(self.block_s, lambda audio: len(cutter.cut(audio).frames), pieces=2)
        fitted = FittedSbmca(self, cutter, given, self._start_atoms(cutter), None, cutter.blocks, cutter.notes)
        cut = cutter.cut(sample)
        if not len(cut.frames):
            return fitted
        learned = fitted.learn(cut.frames - fitted.start(cut) @ cutter.atoms, None).atoms
        return replace(
            fitted, learned=learned, notes=replace(cutter.notes, atoms={"known": cutter.atoms, "background": learned})
        )


@dataclass(frozen=True)
class FittedSbmca:
    """`learned` is the background's dictionary on the sample, from which each block's own is learned.

    `start_atoms` is the dictionary of the start, unless that is the detector's own fit.
    """

    method: Sbmca
    cutter: FrameCutter
    given: Given
    start_atoms: Prepared | None
    learned: Tensor | None
    blocks: Blocks
    notes: Notes

    def start(self, cut: Cut) -> Tensor:
        method, known, solver = self.method, self.cutter.atoms, self.given.solver
        if self.start_atoms is None:
            return cut.codes
        automatic = mca.rms(cut.frames) * (1.0 if method.start == "lasso" else mca.SHARE_OF_LEVEL)
        penalty = automatic if method.start_penalty is None else method.start_penalty
        if method.start == "lasso":
            return solver(cut.frames, self.start_atoms, penalty=penalty).codes
        codes = solver(cut.frames, self.start_atoms, penalty=penalty).codes
        return omp(codes[:, : len(known)] @ known, known, n_nonzero=1).codes

    def learn(self, frames: Tensor, state: OnlineState | None, penalty: float | None = None) -> OnlineState:
        """Eq. 8, on the background's frames."""
        method, seed = self.method, self.given.seed
        if state is None:
            state = OnlineState.of(first_atoms(frames, method.n_atoms, seed) if self.learned is None else self.learned)
        batches = minibatches(frames, 512, range(state.step, state.step + method.learning_steps), seed)
        penalty = method.learning_penalty or penalty or 0.3 * mca.rms(frames)
        for _ in learn_online(batches, state, penalty=penalty, solver=self.given.learning_solver, sparse=frames.is_cpu):
            pass
        return state

    def finish(self, audio: Tensor, parts: Parts, state: OnlineState | None) -> Parts:
        """To denoise, the dictionary must first learn the background between the pulses too, but not the noise."""
        atoms, noise = audio[:0], self.cutter.noise
        if noise:
            frames = mca.overlapped(parts.stems["background"], self.cutter)[0]
            atoms = self.learn(frames, state, 2 * mca.NOISE_PENALTY * noise.rms + 0.3 * mca.rms(frames)).atoms
        return mca.finish(self.cutter, audio, parts, Prepared(atoms), self.given.solver, wiener=self.method.wiener)

    def apply(self, audio: Tensor) -> Parts:
        method, cutter, solver = self.method, self.cutter, self.given.solver
        cut, known = cutter.cut(audio), cutter.atoms.to(audio)
        if not len(cut.frames):
            parts = Parts({"known": cut.sound, "background": audio}, audio, cutter.events(cut, cut.codes))
            return self.finish(audio, parts, None)
        codes, both, state, objectives = self.start(cut), None, None, []
        stages = {"start": mca.two_stems(cutter, audio, cut, codes @ known)}
        penalty = 0.03 * mca.rms(cut.frames) if method.penalty is None else method.penalty
        for count in range(1, method.max_iter + 1):
            state = self.learn(cut.frames - codes @ known, state)
            found, left, objective = mca.code_both(cut.frames, mca.joined(known, state.atoms), penalty, solver, both)
            both = found.codes
            change, codes = ((both[:, : len(known)] - codes) @ known).norm(), both[:, : len(known)]
            objectives.append(objective)
            stages[f"iteration {count}"] = mca.two_stems(cutter, audio, cut, codes @ known)
            if change <= method.tol * (codes @ known).norm():
                break
        parts = Parts(
            stages[f"iteration {count}"],
            cutter.paste(cut, left),
            cutter.events(cut, codes),
            stages,
            {"objective": objectives},
            int((~found.converged).sum()),
        )
        return self.finish(audio, parts, state)
