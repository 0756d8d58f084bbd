import torch

from sepkit.dictionaries import spectral


def test_pools_split_a_mixture_of_exemplars_as_well_as_the_whole_dictionaries_do(monkeypatch):
    dictionaries = [torch.rand(1700, 120) ** 8 for _ in range(2)]
    truth = torch.stack([own[torch.randint(1700, (70,))] for own in dictionaries], 1) * torch.rand(70, 2, 1).add(0.3)
    pooled = spectral.explain(truth.sum(1), dictionaries)
    monkeypatch.setattr(spectral, "POOL", 1700)
    whole = spectral.explain(truth.sum(1), dictionaries)
    assert not torch.equal(pooled, whole)
    assert (pooled - truth).norm() < min(1.05 * (whole - truth).norm(), 0.2 * truth.norm())
