"""Choose between an instantaneous mixture and a room, by how well each predicts a recording's directions."""

from dataclasses import dataclass

from sepkit.mixtures.sample import Sample

INSTANTANEOUS, ROOM = "instantaneous", "room"
MOST_MISFIT = 0.02
"""Instantaneous mixtures of speech measure under a tenth of this."""
OVERLAP = 0.35
"""The misfit, over the regions' own scatter, that sources which overlap can cause in an instantaneous mixture."""
LEAST_GAIN = 1.5
"""From phases, for a room. Panned mixes measure 1 to within a tenth or so, and rooms mostly 4 or more."""


@dataclass(frozen=True)
class Choice:
    model: str
    reason: str

    @classmethod
    def of(cls, sample: Sample) -> Choice:
        if sample.directions is None:
            return cls(INSTANTANEOUS, "there is only one channel" if sample.one_channel else "the input is too short")
        misfit, gain = sample.directions.misfit(sample.columns), sample.directions.gain_from_phases()
        in_a_room = misfit > MOST_MISFIT or (misfit > OVERLAP * sample.directions.scatter and gain > LEAST_GAIN)
        reason = (
            f"a mixing matrix leaves {misfit:.2%} of the clearest moments unexplained, and "
            f"the phases between the channels predict those moments {gain:.1f} times as well as chance"
        )
        return cls(ROOM if in_a_room else INSTANTANEOUS, reason)

    @property
    def details(self) -> dict[str, str]:
        return {"spatial_model": self.model, "spatial_reason": self.reason}
