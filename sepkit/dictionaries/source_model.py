"""Everything that is learned about one source."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepkit.dictionaries import fixed
from sepkit.dsp.framing import Frames
from sepkit.dsp.resampling import resample


@dataclass(frozen=True)
class SourceModel:
    """A source's dictionaries.

    Attributes:
        atoms: (n_atoms, frame_size) windowed waveforms at `atom_rate`, for `basis_pursuit`.
        fourier_gains: (frame_size,) lengths of the Fourier atoms that complete them, per frequency.
        exemplars: For `wiener`, per resolution: (n, n_context, n_bands) moments of audio at `rate`.
    """

    atoms: Tensor
    fourier_gains: Tensor
    exemplars: tuple[Tensor, ...]
    atom_rate: int
    rate: int

    def to(self, device: torch.device) -> SourceModel:
        exemplars = tuple(x.to(device) for x in self.exemplars)
        return replace(
            self, atoms=self.atoms.to(device), fourier_gains=self.fourier_gains.to(device), exemplars=exemplars
        )

    def at(self, atom_rate: int, size: int) -> SourceModel:
        """With its waveform atoms at another rate, centred in frames of another size."""
        if (atom_rate, size) == (self.atom_rate, self.atoms.shape[1]):
            return self
        atoms = resample(self.atoms, self.atom_rate, atom_rate) * (self.atom_rate / atom_rate) ** 0.5
        spare = size - atoms.shape[1]
        atoms = torch.nn.functional.pad(atoms, (spare // 2, spare - spare // 2))
        old = torch.arange(size, device=atoms.device) * (atom_rate * len(self.fourier_gains)) // (self.atom_rate * size)
        gains = self.fourier_gains[old.clamp(max=len(self.fourier_gains) - 1)]
        return replace(self, atoms=atoms, fourier_gains=gains, atom_rate=atom_rate)

    def dictionary(self, mixing: Tensor, *, completed: bool = True) -> Tensor:
        """The waveform atoms; `completed`, with their quadrature twins and with Fourier atoms.

        The twins spare the learner from finding each shape in every phase. The Fourier atoms make sure that
        the source can explain any frame, for under an equality constraint what it cannot goes to the others.
        """
        if not completed:
            return self.atoms
        spanning = fixed.fourier(self.atoms.shape[1], self.atoms) * self.fourier_gains.repeat(2)[:, None]
        # With one channel the Fourier atoms, which all sources share, can tell nothing apart, and cost more.
        spanning = spanning * (0.6 if len(mixing) == 1 else 1)
        return torch.cat([self.atoms, fixed.quadrature(self.atoms), spanning])


def training_frames(audio: Tensor, size: int, overlap: int = 16) -> Tensor:
    """The audible windowed frames of 1-D audio, with their levels drawn towards a norm of 1."""
    frames = Frames(size, overlap).cut(audio / audio.abs().max().clamp(min=1e-30))
    norms = frames.norm(dim=-1, keepdim=True)
    audible = norms[:, 0] > 0.1 * norms.mean()
    return frames[audible] / (norms[audible] ** 0.7 * (norms[audible] ** 0.3).mean())
