"""Give a stem back as the kind of file that went in."""

from sepkit.io.export.files import export
from sepkit.io.export.track import Track

__all__ = ["Track", "export"]
