"""What the methods share. A method is made on the host for one pattern, and holds no values."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._band import entry_indices
from .._indexing import take
from .._operators import Operator, SparseOperator
from .._space import PyTree
from .grid import GridOperator
from .refine import power_of_two, refine


class Method(abc.ABC):
    """A way to solve with matrices of one pattern. Vectors are flat and have the matrix's dtype."""

    description: str

    @abc.abstractmethod
    def factor(self, matrix: Operator) -> PyTree:
        """The arrays that `solve` needs."""

    @abc.abstractmethod
    def solve(
        self, matrix: Operator, factors: PyTree, b: jax.Array, transposed: bool
    ) -> tuple[jax.Array, jax.Array]:
        """The solution with `matrix` or its transpose, and whether it can be trusted."""


class SquareMethod(Method):
    """A method that gives an approximate inverse, and leaves the rest to refinement."""

    @abc.abstractmethod
    def substitute(self, factors: PyTree, b: jax.Array, transposed: bool) -> jax.Array:
        """The solution as the factors give it, unchecked."""

    def solve(
        self, matrix: Operator, factors: PyTree, b: jax.Array, transposed: bool
    ) -> tuple[jax.Array, jax.Array]:
        # The checks compare rows, and those of the transpose have not been scaled yet.
        matrix, scales = equilibrate(matrix._transpose()) if transposed else (matrix, 1)
        return refine(
            lambda residual: self.substitute(factors, residual / scales, transposed),
            matrix._apply,
            lambda x: jax.tree.map(abs, matrix)._apply(x),
            b * scales,
        )


class Singular(SquareMethod):
    """For patterns of any shape that no values give full rank. SuperLU may crash on those."""

    description = "none, as no matrix with this pattern has full rank"

    def factor(self, matrix: Operator) -> None:
        return None

    def substitute(self, factors: None, b: jax.Array, transposed: bool) -> jax.Array:
        return jnp.full_like(b, jnp.nan)

    def solve(
        self, matrix: Operator, factors: None, b: jax.Array, transposed: bool
    ) -> tuple[jax.Array, jax.Array]:
        size = matrix.pattern.shape[not transposed]
        return jnp.full(size, jnp.nan, b.dtype), jnp.array(False)


def equilibrate(matrix: Operator) -> tuple[Operator, jax.Array]:
    """The matrix with its rows scaled to about one size, and what each was multiplied by."""
    ones = jnp.ones(matrix.pattern.shape[1], jnp.finfo(matrix._dtype).dtype)
    scales = (1 / power_of_two(jax.tree.map(abs, matrix)._apply(ones))).astype(matrix._dtype)
    if isinstance(matrix, GridOperator):
        return eqx.tree_at(lambda band: band.grid, matrix, matrix.grid * scales[None]), scales
    rows, _ = entry_indices(matrix.pattern)
    return SparseOperator(matrix._entries() * take(scales, rows), matrix.pattern), scales


def apply_linear(
    function: Callable[[jax.Array], jax.Array], b: jax.Array, transposed: bool
) -> jax.Array:
    """A square linear `function` of b, or its transpose's."""
    return jax.vjp(function, b)[1](b)[0] if transposed else function(b)


def arrange(values: jax.Array, sources: np.ndarray, *extras: Any) -> jax.Array:
    """`[*values, 0, *extras][sources]`: one gather that lays out a matrix or a vector."""
    tail = jnp.stack([jnp.asarray(extra, values.dtype) for extra in (0, *extras)])
    return take(jnp.concatenate([values, tail]), sources.ravel()).reshape(sources.shape)


def inverse(positions: np.ndarray, size: int) -> np.ndarray:
    """For each of `size` places, which item goes there; `len(positions)` where none does."""
    items = np.full(size, len(positions), np.int64 if len(positions) >= 2**31 else np.int32)
    items[positions] = np.arange(len(positions))
    return items
