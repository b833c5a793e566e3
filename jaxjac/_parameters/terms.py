"""Terms: part of a gradient as a sum of k outer products, kept as their factors.

Rows are counted by two axes: n samples, and o outputs of each. A factor that the outputs of one
sample share, such as a layer's input, has length one along the second.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

einsum = functools.partial(jnp.einsum, precision="highest")


class Layout(NamedTuple):
    """An array seen as a p × q matrix: some of its axes count the rows, the rest the columns."""

    shape: tuple[int, ...]
    left: tuple[int, ...]
    right: tuple[int, ...]

    def sizes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    @property
    def p(self) -> int:
        return math.prod(self.sizes(self.left))

    @property
    def q(self) -> int:
        return math.prod(self.sizes(self.right))

    def fold(self, array: Any) -> Any:
        """The matrix, from the array in any shape."""
        return array.reshape(self.shape).transpose(self.left + self.right).reshape(self.p, self.q)

    def unfold(self, matrices: jax.Array) -> jax.Array:
        """From (..., p, q) to the flat array, (..., p q)."""
        order, lead = self.left + self.right, matrices.shape[:-2]
        arrays = matrices.reshape(math.prod(lead), *self.sizes(order))
        return arrays.transpose(0, *(1 + np.argsort(order))).reshape(*lead, self.p * self.q)

    def locate(self, flat: Any) -> tuple[Any, Any]:
        """The row and the column of each position in the flat array."""
        where = unravel(flat, self.shape)
        i, j = (ravel([where[a] for a in axes], self.sizes(axes)) for axes in self[1:])
        return i + 0 * flat, j + 0 * flat

    def position(self, i: Any, j: Any) -> Any:
        """The inverse of `locate`."""
        where = unravel(i, self.sizes(self.left)) + unravel(j, self.sizes(self.right))
        order = np.argsort(self.left + self.right)
        return ravel([where[axis] for axis in order], self.shape) + 0 * (i + j)


class Term(eqx.Module):
    """For each row, the matrix `sum(outer(left[k], right[k]) for k)`.

    In a sparse term each left factor is a unit vector, and only its index is held.
    """

    left: jax.Array  # (n, o, k, p), or indices (n, o, k)
    right: jax.Array  # (n, o, k, q)
    layout: Layout = eqx.field(static=True)

    @property
    def is_sparse(self) -> bool:
        return self.left.ndim < self.right.ndim

    @property
    def rank(self) -> int:
        return self.right.shape[-2]

    def mv(self, vector: jax.Array) -> jax.Array:
        matrix, left, right = self.layout.fold(vector), self.left, self.right
        if self.is_sparse:
            return (matrix.at[left].get(mode="promise_in_bounds") * right).sum((2, 3))
        if left.shape[1] > right.shape[1]:  # the matrix product goes to the shared factor
            matrix, left, right = matrix.T, right, left
        return (einsum("nokp,pq->nokq", left, matrix) * right).sum((2, 3))

    def rmv(self, weights: jax.Array) -> jax.Array:
        left, right, weights = self.left, self.right, weights[:, :, None, None]
        if self.is_sparse:
            zeros = jnp.zeros((self.layout.p, self.layout.q), right.dtype)
            matrix = zeros.at[self._indices].add(right * weights, mode="promise_in_bounds")
        elif left.shape[1] > right.shape[1]:
            matrix = einsum("nokp,nokq->pq", left * weights, right)
        else:
            matrix = einsum("nokp,nokq->pq", left, right * weights)
        return self.layout.unfold(matrix)

    def dense(self) -> jax.Array:
        """The rows, (n, o, p q)."""
        if self.is_sparse:
            zeros = jnp.zeros((self.layout.p, self.layout.q), self.right.dtype)
            put = lambda indices, values: zeros.at[indices].add(values, mode="promise_in_bounds")
            return self.layout.unfold(jax.vmap(jax.vmap(put))(self._indices, self.right))
        if self.rank == 1:  # a product that XLA can fuse with what follows
            return self.layout.unfold(self.left[:, :, 0, :, None] * self.right[:, :, 0, None, :])
        return self.layout.unfold(einsum("nokp,nokq->nopq", self.left, self.right))

    def entries(self) -> tuple[jax.Array, jax.Array]:
        """A sparse term's positions and values, each (n, o, k q). Positions may repeat."""
        n, o, k, q = self.right.shape
        j = jnp.arange(q, dtype=self.left.dtype).reshape(1, 1, 1, q)
        positions = self.layout.position(self._indices[..., None], j)
        return positions.reshape(n, o, k * q), self.right.reshape(n, o, k * q)

    def squares(self) -> jax.Array:
        """The squared lengths that its rows would have if its products were orthogonal, (n, o)."""
        lefts = 1 if self.is_sparse else (self.left**2).sum(3)
        return (lefts * (self.right**2).sum(3)).sum(2)

    def orthogonal(self) -> "Term":
        """The same rows, as sums of products that can't cancel each other.

        Products that do, as in a finite difference, would lose twice the digits in a Gramian.
        """
        left, right = self.left, self.right
        if self.rank < 2:
            return self
        if self.is_sparse:  # all that share an index go to the first of them
            first = (left[..., None] == left[..., None, :]).argmax(-1)
            add = lambda slots, values: jnp.zeros_like(values).at[slots].add(values)
            right = jax.vmap(jax.vmap(add))(jnp.broadcast_to(first, right.shape[:-1]), right)
        elif (left.shape[1], left.size) <= (right.shape[1], right.size):
            left, right = _orthogonalized(left, right)
        else:
            right, left = _orthogonalized(right, left)
        return Term(left, right, self.layout)

    def inner(self, other: "Term") -> jax.Array:
        """The inner products of its rows with those of a term in the same layout, (n, o, n, o).

        For outer products, ⟨a bᵀ, c dᵀ⟩ = ⟨a, c⟩ ⟨b, d⟩.
        """
        if self.is_sparse and other.is_sparse:
            lefts = self.left[..., None, None, None] == other.left[None, None, None]
        elif self.is_sparse:
            lefts = jnp.moveaxis(other.left, -1, 0).at[self.left].get(mode="promise_in_bounds")
        elif other.is_sparse:
            lefts = self.left.at[..., other.left].get(mode="promise_in_bounds")
        else:
            lefts = einsum("nokp,mrlp->nokmrl", self.left, other.left)
        rights = einsum("nokq,mrlq->nokmrl", self.right, other.right)
        return (lefts.astype(rights.dtype) * rights).sum((2, 5))

    @property
    def _indices(self) -> jax.Array:
        return jnp.broadcast_to(self.left, self.right.shape[:-1])


def _orthogonalized(basis: jax.Array, other: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Modified Gram-Schmidt on `basis`. What it takes from a product, `other` makes up for.

    That holds for any multiples, so derivatives take them as constants, and a floor can bound them.
    """
    order = jnp.arange(basis.shape[2]).reshape(1, 1, -1)
    floor = jnp.finfo(basis.dtype).eps * (basis**2).sum(3).max(2, keepdims=True)

    def step(basis: jax.Array, j: jax.Array) -> tuple[jax.Array, jax.Array]:
        pivot = lax.dynamic_slice_in_dim(basis, j, 1, 2)
        multiples = lax.stop_gradient((basis * pivot).sum(3) / ((pivot**2).sum(3) + floor))
        multiples = jnp.where((order > j) & jnp.isfinite(multiples), multiples, 0)
        return basis - multiples[..., None] * pivot, multiples

    basis, multiples = lax.scan(step, basis, order.ravel())
    return basis, other + einsum("jnok,nokq->nojq", multiples, other)


def ravel(coordinates: Sequence[Any], shape: Sequence[int]) -> Any:
    """Row-major positions from coordinates, unchecked."""
    flat = 0
    for coordinate, size in zip(coordinates, shape, strict=True):
        flat = flat * size + coordinate
    return flat


def unravel(flat: Any, shape: Sequence[int]) -> list[Any]:
    """The inverse of `ravel`."""
    coordinates = []
    for size in shape[:0:-1]:
        coordinates.append(flat % size)
        flat = flat // size
    return [flat, *coordinates[::-1]][: len(shape)]
