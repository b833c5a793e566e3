"""Banded LU with partial pivoting, as a scan down the rows.

Step k sees a window of the matrix: rows k to k + lower, and the lower + upper + 1 columns from k
on. Row swaps can't carry an entry beyond it, and the row that enters it fits it exactly.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from .._compat import COMPILES_SMALL_LOOPS
from .._operators import Operator
from .method import SquareMethod, apply_linear


class Factors(NamedTuple):
    """What each step did."""

    swaps: jax.Array  # (n,): the row of the window that was swapped with its first
    multipliers: jax.Array  # (n, lower): the column of L below the diagonal
    rows: jax.Array  # (n, lower + upper + 1): the row of U from the diagonal on


class Banded(SquareMethod):
    def __init__(self, lower: int, upper: int):
        self.lower, self.upper = lower, upper
        self.description = f"banded LU ({lower} below the diagonal, {upper} above)"

    def factor(self, matrix: Operator) -> Factors:
        rows = matrix._band(range(-self.lower, self.upper + 1)).grid.T
        return factor(rows, self.lower)

    def substitute(self, factors: Factors, b: jax.Array, transposed: bool) -> jax.Array:
        return apply_linear(functools.partial(substitute, factors), b, transposed)


def factor(rows: jax.Array, lower: int) -> Factors:
    """Factor the matrix whose entry (i, j) is `rows[i, lower + j - i]`."""
    eliminate = functools.partial(_eliminate, lower=lower)
    if COMPILES_SMALL_LOOPS or jax.device_count() > 1:
        return eliminate(rows)

    # Earlier versions run this loop an operation at a time, 15 times slower on a narrow band,
    # unless the call bears the mark that XLA gives to loops it compiles as one kernel. Such a
    # kernel can't hold the collectives of a sharded matrix, nor a large sum.
    def as_one_kernel(rows: jax.Array) -> Factors:
        return set_xla_metadata(eliminate(rows), xla_cpu_small_call="true", inlineable="false")

    return lax.platform_dependent(rows, cpu=as_one_kernel, default=eliminate)


def substitute(factors: Factors, b: jax.Array) -> jax.Array:
    """Solve with L from the top, then with U from the bottom."""
    lower, width = factors.multipliers.shape[1], factors.rows.shape[1]

    def down(pending: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        swap, multipliers, entering = step
        y, rest = _swap(jnp.concatenate([pending, entering[None]]), swap)
        return rest - multipliers * y, y

    def up(known: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        row, y = step
        x = (y - (row[1:] * known).sum()) / row[0]
        return jnp.concatenate([x[None], known])[:-1], x

    b = jnp.pad(b, (0, lower))
    _, y = lax.scan(down, b[:lower], (factors.swaps, factors.multipliers, b[lower:]))
    return lax.scan(up, jnp.zeros(width - 1, b.dtype), (factors.rows, y), reverse=True)[1]


@functools.partial(jax.jit, static_argnames="lower")
def _eliminate(rows: jax.Array, lower: int) -> Factors:
    def step(pending: jax.Array, entering: jax.Array) -> tuple[jax.Array, Factors]:
        window = jnp.concatenate([pending, entering[None]])
        swap = lax.argmax(abs(window[:, 0]), 0, np.int32)
        pivot, rest = _swap(window, swap)
        multipliers = rest[:, 0] / pivot[0]
        rest = rest[:, 1:] - multipliers[:, None] * pivot[None, 1:]
        return jnp.pad(rest, ((0, 0), (0, 1))), Factors(swap, multipliers, pivot)

    # Row i of the first window starts lower - i slots in. Rows cut one slot shorter each move
    # one place to the right of the row above.
    rows, width = jnp.pad(rows, ((0, lower), (0, 0))), rows.shape[1]
    spaced = jnp.pad(rows[:lower], ((0, 0), (0, lower + 1))).ravel()
    skewed = spaced[: lower * (width + lower)].reshape(lower, width + lower)
    return lax.scan(step, skewed[:, lower:], rows[lower:])[1]


def _swap(window: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Swap row `index` with the first, and split that from the rest."""
    chosen = lax.dynamic_index_in_dim(window, index, keepdims=False, allow_negative_indices=False)
    moved = lax.broadcasted_iota(np.int32, window[1:].shape, 0) + 1 == index
    return chosen, jnp.where(moved, window[:1], window[1:])
