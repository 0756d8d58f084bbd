"""Keep what solvers work out from a dictionary, for a caller that will use it again."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Prepared:
    """Atoms that will not change, in place of a tensor for `lasso`, `ista`, `fista` and `basis_pursuit`.

    The first call that needs their Gram matrix or its eigendecomposition leaves it here for the later ones.
    """

    atoms: Tensor
    _forms: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, atoms: Tensor | Prepared) -> Prepared:
        return atoms if isinstance(atoms, Prepared) else cls(atoms)

    def form[Form](self, build: Callable[..., Form], folded: Tensor, *options: Hashable) -> Form:
        """`build(folded, *options)`, worked out once. `folded` is the atoms as a `Layout` holds them."""
        key = build, folded.shape, folded.dtype, folded.device, options
        if key not in self._forms:
            self._forms[key] = build(folded, *options)
        return self._forms[key]
