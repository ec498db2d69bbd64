"""One parameter's gradient for each record of a chunk, in forms that need not be multiplied out.

Dimension 0 always counts records. A form takes its norms and its sum from the same float32
numbers, so the clipping bound holds whatever those numbers are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch
from torch import Tensor

# Writing, measuring and summing one number of a whole gradient takes about as long as this many
# multiply-adds inside a matrix product.
_MEMORY_COST = 16
# Bounds the float32 rounding of a Gram product, relative to the size of its terms.
_GRAM_ROUNDING = 1e-6
# Squares of smaller numbers underflow, and a huge other factor could hide behind that zero.
_SMALLEST_SQUARE = torch.tensor(1e-30)


@dataclass(frozen=True)
class Whole:
    """The gradients themselves, `[records, *shape]`, with the dimensions in any memory order."""

    values: Tensor

    def whole(self) -> Tensor:
        return self.values

    def only(self, records: Tensor) -> Whole:
        return Whole(self.values[records])

    def squared_norms(self) -> Tensor:
        return _squared_lengths(self.values if self.values.dim() == 2 else self._rows()[0])

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        if total.dim() == 1:
            total.addmv_(self.values.T, scales)
            return
        rows, order = self._rows()
        total = total.permute(order)
        total.add_((scales @ rows).view(total.shape))

    def _rows(self) -> tuple[Tensor, list[int]]:
        """One row a record, read in memory order to avoid a copy, and that order."""
        strides = self.values.stride()[1:]
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        in_order = self.values.permute(0, *(dim + 1 for dim in order))
        return in_order.reshape(len(in_order), -1), order


@dataclass(frozen=True)
class Product:
    """One outer product a record: the weight gradient of a linear layer on a vector."""

    backprops: Tensor  # [records, outputs]
    inputs: Tensor  # [records, inputs]

    def whole(self) -> Tensor:
        return self.backprops.unsqueeze(2) * self.inputs.unsqueeze(1)

    def only(self, records: Tensor) -> Product:
        return Product(self.backprops[records], self.inputs[records])

    def squared_norms(self) -> Tensor:
        return _padded_squares(self.backprops).mul_(_padded_squares(self.inputs))

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        if total.shape[0] <= total.shape[1]:
            total.addmm_(self.backprops.T * scales, self.inputs)
        else:
            total.addmm_(self.backprops.T, self.inputs * scales.unsqueeze(1))


@dataclass(frozen=True)
class Outer:
    """A sum over positions of outer products: the weight gradient of a linear or conv layer."""

    backprops: Tensor  # [records, positions, outputs]
    inputs: Tensor  # [records, positions, inputs]; a convolution's patches have channels last
    shape: torch.Size

    def whole(self) -> Tensor:
        if self.inputs.shape[2] < self.backprops.shape[2]:  # long rows multiply faster
            return self._as_weights(torch.bmm(self.inputs.mT, self.backprops).mT)
        return self._as_weights(torch.bmm(self.backprops.mT, self.inputs))

    def only(self, records: Tensor) -> Outer:
        return replace(self, backprops=self.backprops[records], inputs=self.inputs[records])

    def squared_norms(self) -> Tensor:
        """Ghost norms: |Σ g_s a_sᵀ|² = Σ (g_s·g_t)(a_s·a_t), over all positions s and t."""
        products = _gram(self.backprops).mul_(_gram(self.inputs))
        # Where positions cancel, rounding could make the norm look smaller than it is.
        terms = products.diagonal(dim1=1, dim2=2).sqrt().sum(1)
        return products.sum((1, 2)).clamp_(min=0) + _GRAM_ROUNDING * terms.square()

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        backprops, inputs = self.backprops, self.inputs
        if backprops.shape[2] <= inputs.shape[2]:
            backprops = backprops * scales.view(-1, 1, 1)
        else:
            inputs = inputs * scales.view(-1, 1, 1)
        backprops, inputs = backprops.flatten(0, 1).T, inputs.flatten(0, 1)
        if total.dim() == 2:
            total.addmm_(backprops, inputs)
        else:
            total.add_(self._as_weights((backprops @ inputs).unsqueeze(0))[0])

    def ghost_is_cheaper(self) -> bool:
        _, positions, outputs = self.backprops.shape
        inputs = self.inputs.shape[2]
        gram_cost = positions**2 * (inputs + outputs + _MEMORY_COST)
        return positions == 1 or gram_cost < _MEMORY_COST * inputs * outputs

    def _as_weights(self, matrices: Tensor) -> Tensor:
        outputs, channels, *kernel = self.shape
        return matrices.view(len(matrices), outputs, *kernel, channels).movedim(-1, 2)


@dataclass(frozen=True)
class Lookups:
    """An embedding table's gradient: one row for each position, and zero elsewhere."""

    backprops: Tensor  # [records, positions, width]
    indices: Tensor  # [records, positions]
    shape: torch.Size

    def whole(self) -> Tensor:
        tables = self.backprops.new_zeros(len(self.indices), *self.shape)
        rows = self.indices.unsqueeze(2).expand_as(self.backprops)
        return tables.scatter_add_(1, rows, self.backprops)

    def only(self, records: Tensor) -> Lookups:
        return replace(self, backprops=self.backprops[records], indices=self.indices[records])

    def squared_norms(self) -> Tensor:
        return _squared_lengths(self._merged[1].flatten(1))

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        indices, rows = self._merged
        total.index_add_(0, indices.flatten(), (rows * scales.view(-1, 1, 1)).flatten(0, 1))

    @cached_property
    def _merged(self) -> tuple[Tensor, Tensor]:
        """Indices and gradients, with a record's uses of one row added into the first of them.

        Only once, since a GPU adds in another order each time.
        """
        records, positions, width = self.backprops.shape
        indices = self.indices.sort(1).values
        starts = torch.arange(records, device=indices.device).unsqueeze(1) * positions
        firsts = torch.searchsorted(indices.contiguous(), self.indices.contiguous()) + starts
        rows = self.backprops.new_zeros(records * positions, width)
        rows.index_add_(0, firsts.flatten(), self.backprops.flatten(0, 1))
        return indices, rows.view(records, positions, width)


Gradients = Whole | Product | Outer | Lookups


def combine(uses: Sequence[Gradients]) -> Gradients:
    """Add up every use of one parameter, in the cheapest form.

    This must come before the norm: the norm of a sum is not the sum of its parts' norms.
    """
    outers = [use for use in uses if isinstance(use, Outer)]
    if len(outers) == len(uses):
        outer = outers[0]
        if len(outers) > 1:
            backprops = torch.cat([use.backprops for use in outers], dim=1)
            outer = Outer(backprops, torch.cat([use.inputs for use in outers], dim=1), outer.shape)
        if outer.inputs.shape[1] == 1 and len(outer.shape) == 2:
            return Product(outer.backprops[:, 0], outer.inputs[:, 0])
        return outer if outer.ghost_is_cheaper() else Whole(outer.whole())
    if len(uses) == 1:
        return uses[0]
    return Whole(reduce(torch.add, (use.whole() for use in uses)))


def squared_norms(gradients: dict[int, Gradients]) -> Tensor:
    """Each record's, over all the parameters."""
    return reduce(torch.add, [each.squared_norms() for each in gradients.values()])


def add_clipped(
    totals: Sequence[Tensor],
    gradients: dict[int, Gradients],
    squares: Tensor,
    clip_norm: float | Tensor,
) -> None:
    """`squares` are the records' `squared_norms`, and are overwritten."""
    scales = squares.add_(_SMALLEST_SQUARE).rsqrt_().mul_(clip_norm).clamp_(max=1)
    for at, each in gradients.items():
        each.add_to(totals[at], scales)


def sum_positions(values: Tensor, records: int, width: int) -> Whole:
    """The gradients of a vector that acted at every position of a record, as a bias does."""
    values = values.reshape(records, -1, width)
    return Whole(values[:, 0] if values.shape[1] == 1 else values.sum(1))


def bytes_held(gradients: Gradients) -> int:
    return sum(part.nbytes for part in vars(gradients).values() if isinstance(part, Tensor))


def _gram(vectors: Tensor) -> Tensor:
    products = torch.bmm(vectors, vectors.mT)
    products.diagonal(dim1=1, dim2=2).add_(_SMALLEST_SQUARE)
    return products


def _squared_lengths(rows: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return lengths.mul_(lengths)


def _padded_squares(rows: Tensor) -> Tensor:
    return _squared_lengths(rows).add_(_SMALLEST_SQUARE)
