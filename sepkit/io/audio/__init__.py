"""Read audio and video files as `Recording`s, and write stems."""

from sepkit.io.audio.files import holds_audio, open_audio
from sepkit.io.audio.stems import StemWriter

__all__ = ["StemWriter", "holds_audio", "open_audio"]
