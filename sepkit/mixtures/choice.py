"""Choose between an instantaneous mixture and a room, by how well each predicts a recording's directions."""

from dataclasses import dataclass

from sepkit.mixtures.sample import Sample

INSTANTANEOUS, ROOM = "instantaneous", "room"
MOST_MISFIT = 0.02
"""Instantaneous mixtures of speech measure under a tenth of this."""
EXACT = 1e-5
"""A misfit below this is rounding."""
BETTER = 0.95
"""The room's misfit must be below this share of the matrix's. On a panned mix its extra freedom only adds error."""


@dataclass(frozen=True)
class Choice:
    model: str
    reason: str

    @classmethod
    def of(cls, sample: Sample) -> "Choice":
        if sample.directions is None:
            return cls(INSTANTANEOUS, "there is only one channel" if sample.one_channel else "the input is too short")
        flat, varying = sample.directions.misfit(sample.columns), sample.directions.misfit_by_frequency(sample.columns)
        in_a_room = flat > MOST_MISFIT or (flat > EXACT and varying < BETTER * flat)
        reason = (
            f"fixed gains leave {flat:.2%} of the clearest moments unexplained, "
            f"and gains and phases that change with frequency leave {varying:.2%}"
        )
        return cls(ROOM if in_a_room else INSTANTANEOUS, reason)

    @property
    def details(self) -> dict[str, str]:
        return {"spatial_model": self.model, "spatial_reason": self.reason}
