"""The separation methods. Each is a frozen dataclass of settings that follows `Separator`."""

from sepkit.methods.papers.baselines import LowrankSparse, Nnsc, Rpca, Svd
from sepkit.methods.papers.mca import McaDct, McaIdentity
from sepkit.methods.papers.pursuit import BasisPursuit
from sepkit.methods.papers.sbmca import Sbmca
from sepkit.methods.protocol import Separator
from sepkit.methods.pulse import Pulse
from sepkit.methods.wiener import Wiener

METHODS: dict[str, type[Separator]] = {
    "pulse": Pulse,
    "sbmca": Sbmca,
    "mca_dct": McaDct,
    "mca_identity": McaIdentity,
    "nnsc": Nnsc,
    "svd": Svd,
    "rpca": Rpca,
    "lowrank_sparse": LowrankSparse,
    "basis_pursuit": BasisPursuit,
    "wiener": Wiener,
}

__all__ = [
    "METHODS",
    "BasisPursuit",
    "LowrankSparse",
    "McaDct",
    "McaIdentity",
    "Nnsc",
    "Pulse",
    "Rpca",
    "Sbmca",
    "Separator",
    "Svd",
    "Wiener",
]
