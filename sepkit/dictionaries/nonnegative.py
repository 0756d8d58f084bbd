"""Non-negative sparse coding (Hoyer 2002); at zero penalty, plain NMF (Lee and Seung 1999)."""

import torch
from torch import Tensor

from sepkit.dsp.tensors import gaussian, generator, tiny, unit


def nnsc(
    magnitudes: Tensor,
    n_atoms: int,
    *,
    penalty: float = 0.0,
    atoms: Tensor | None = None,
    steps: int = 200,
    seed: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Minimise ½‖magnitudes − codes @ atoms‖² + penalty·Σ codes, over non-negative codes and atoms of norm 1.

    The updates are multiplicative, with the norm constraint folded in (Eggert and Körner 2004).

    Args:
        magnitudes: (n_frames, n_bins), non-negative.
        n_atoms: How many atoms to learn.
        penalty: The weight of the ℓ1 norm.
        atoms: Fixed (n_atoms, n_bins) atoms, to find only the codes.
        steps: Updates.
        seed: Of the random start.

    Returns:
        The codes, the atoms, and the objective after each step.
    """
    stream, learning, floor = generator(seed), atoms is None, tiny(magnitudes)
    if atoms is None:
        atoms = unit(gaussian((n_atoms, magnitudes.shape[1]), stream, magnitudes).abs() * (magnitudes.mean(0) + floor))
    codes = (
        gaussian((len(magnitudes), n_atoms), stream, magnitudes).abs() * magnitudes.norm(dim=1, keepdim=True) / n_atoms
    )
    objectives = []
    for _ in range(steps):
        codes = codes * (magnitudes @ atoms.T) / (codes @ (atoms @ atoms.T) + penalty + floor)
        if learning:
            wanted, given = codes.T @ magnitudes, (codes.T @ codes) @ atoms
            up = wanted + atoms * (given * atoms).sum(1, keepdim=True)
            atoms = unit(atoms * up / (given + atoms * (wanted * atoms).sum(1, keepdim=True) + floor))
        objectives.append((magnitudes - codes @ atoms).square().sum() / 2 + penalty * codes.sum())
    return codes, atoms, torch.stack(objectives)
