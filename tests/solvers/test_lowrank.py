import numpy as np
import pytest
import torch

from sepkit.solvers.lowrank import low_rank_plus_sparse, truncated_svd


def test_truncation_leaves_exactly_the_smaller_singular_values(device):
    frames = torch.randn(30, 20, dtype=torch.float64)
    error = (frames - truncated_svd(frames.to(device), 3).cpu()).square().sum()
    assert error == pytest.approx(np.square(np.linalg.svd(frames.numpy(), compute_uv=False)[3:]).sum())


@pytest.mark.parametrize("with_atoms", [False, True])
def test_a_planted_low_rank_part_and_sparse_codes_are_recovered(with_atoms, device):
    atoms = torch.cat([torch.linalg.qr(torch.randn(60, 60)).Q, torch.eye(60)[:8]]) if with_atoms else torch.eye(60)
    low, codes = (
        torch.randn(80, 2) @ torch.randn(2, 60),
        5 * torch.randn(80, len(atoms)) * (torch.rand(80, len(atoms)) < 0.04),
    )
    found = low_rank_plus_sparse((low + codes @ atoms).to(device), atoms.to(device) if with_atoms else None, tol=1e-6)
    assert found.converged
    torch.testing.assert_close(found.low_rank.cpu(), low, atol=1e-2, rtol=0)
    torch.testing.assert_close(found.codes.cpu(), codes, atol=1e-2, rtol=0)
