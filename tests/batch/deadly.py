"""A method that kills its process: always at 8 kHz, and at 12 kHz unless the blocks are short."""

import os
import signal
from dataclasses import dataclass

from sepkit.methods.protocol import Blocks, Notes, Parts


@dataclass(frozen=True)
class Deadly:
    rate: int = 0

    def fit(self, recording, given):
        return Deadly(recording.rate)

    @property
    def blocks(self):
        return Blocks.lasting(16, 0.5, self.rate)

    @property
    def notes(self):
        return Notes()

    def apply(self, audio):
        if self.rate == 8000 or (self.rate == 12_000 and audio.shape[-1] > 10 * self.rate):
            os.kill(os.getpid(), signal.SIGKILL)
        return Parts({"background": audio}, audio)
