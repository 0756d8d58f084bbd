"""Scores against true stems, in decibels, for whole signals or summed block by block."""

import torch
from torch import Tensor
from torch.nn import functional
lazy from scipy.optimize import linear_sum_assignment

CEILING_DB = 150.0
BLOCK_S = 400 / 14_700
"""The block of the semi-blind MCA paper's error histograms."""
MOST_BLOCKS = 20_000


def decibels(signal: Tensor, error: Tensor) -> Tensor:
    return (10 * (signal / error.clamp(min=0)).log10()).nan_to_num(CEILING_DB).clamp(-CEILING_DB, CEILING_DB)


def snr(truth: Tensor, estimate: Tensor) -> Tensor:
    """10·log₁₀(‖truth‖² / ‖estimate − truth‖²) along the last axis."""
    return decibels(truth.double().square().sum(-1), (estimate - truth).double().square().sum(-1))


def best_pairs(merit: Tensor) -> list[tuple[int, int]]:
    """(row, column) pairs, each row and column used at most once, with the greatest total merit."""
    rows, columns = linear_sum_assignment(merit.cpu().numpy(), maximize=True)
    return list(zip(rows.tolist(), columns.tolist(), strict=True))


def block_errors(error: Tensor, rate: int, length: int) -> Tensor:
    """(..., n_blocks) ℓ2 norm per sample of (..., n_channels, n) errors, thinned for a recording of this length."""
    size = max(1, round(BLOCK_S * rate))
    blocks = functional.pad(error, (0, -error.shape[-1] % size)).unflatten(-1, (-1, size))
    return blocks[..., :: 1 + length // size // MOST_BLOCKS, :].norm(dim=(-3, -1)).cpu() / size


class Tally:
    """Running sums from which every estimate can be scored against every true stem."""

    def __init__(self, rate: int, length: int) -> None:
        self.rate, self.length = rate, length
        self.sums = torch.zeros(3, 1, 1, dtype=torch.float64, device="cpu")
        self.blocks: list[Tensor] = []

    def add(self, truths: Tensor, estimates: Tensor) -> None:
        """Take in a stretch of (n_truths, n_channels, n) and (n_estimates, n_channels, n) audio."""
        self.blocks.append(torch.stack([block_errors(estimates - truth, self.rate, self.length) for truth in truths]))
        left, right = truths.flatten(1).double(), estimates.flatten(1).double()
        sums = torch.broadcast_tensors(left.square().sum(1, keepdim=True), left @ right.T, right.square().sum(1))
        self.sums = self.sums + torch.stack(sums).cpu()

    @property
    def snr(self) -> Tensor:
        """(n_truths, n_estimates)."""
        truth, cross, estimate = self.sums
        return decibels(truth, truth - 2 * cross + estimate)

    @property
    def si_sdr(self) -> Tensor:
        """The same for the scale-invariant SDR (Le Roux et al. 2019)."""
        truth, cross, estimate = self.sums
        along = (cross.square() / truth).nan_to_num(0)
        return torch.where(along > 0, decibels(along, estimate - along), -CEILING_DB)

    def errors(self, truth: int, estimate: int) -> Tensor:
        return torch.cat([part[truth, estimate] for part in self.blocks])
