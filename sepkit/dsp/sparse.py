"""A sparse matrix that mixes the rows of a large tensor, and so keeps each recording to its own without padding."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from sepkit.dsp.tensors import indices


@dataclass(frozen=True)
class Sparse:
    """The entries of a real matrix, in order of row. Its products are summed in the same order on every run."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[int, int]

    @classmethod
    def of(cls, columns: Tensor, values: Tensor, n_columns: int) -> Sparse:
        """From (n_rows, n) entries for each row. Those that are zero are left out, and may name any column."""
        rows, slots = values.nonzero().unbind(1)
        return cls(rows, columns[rows, slots], values[rows, slots], (len(values), n_columns))

    @cached_property
    def _starts(self) -> Tensor:
        return torch.searchsorted(self.rows.contiguous(), indices(self.shape[0], self.rows))

    @cached_property
    def transposed(self) -> Sparse:
        rows, order = self.columns.sort(stable=True)
        return Sparse(rows, self.rows[order], self.values[order], (self.shape[1], self.shape[0]))

    def pow(self, exponent: float) -> Sparse:
        """Entry by entry."""
        return replace(self, values=self.values**exponent)

    def only(self, columns: Tensor) -> Sparse:
        """With only these columns, which are in order."""
        numbers = columns.new_full(self.shape[1:], -1).index_copy_(0, columns, indices(len(columns), columns))
        kept = ((numbers := numbers[self.columns]) >= 0).nonzero()[:, 0]
        return Sparse(self.rows[kept], numbers[kept], self.values[kept], (self.shape[0], len(columns)))

    def __matmul__(self, table: Tensor) -> Tensor:
        """(n_rows, ...) from (n_columns, ...), real or complex."""
        if table.is_complex():
            return torch.view_as_complex(self @ torch.view_as_real(table))
        flat = table.reshape(len(table), -1)
        sums = functional.embedding_bag(self.columns, flat, self._starts, mode="sum", per_sample_weights=self.values)
        return sums.view(-1, *table.shape[1:])
