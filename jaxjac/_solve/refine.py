"""Iterative refinement, which also decides whether a solution can be trusted.

Two things are measured. The backward error, the residual over the terms that were summed to get
it, shows a factorization that was unstable. The size of a correction shows a matrix that is
singular to working precision: its solution has a tiny backward error, but each correction is as
large as the solution itself. A correction costs a solve, so one is made only if there is doubt.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MAX_STEPS = 10
ROUNDING = 16  # a backward error of this many eps is left alone
SETTLED = 1e-4  # the most that the last two relative corrections may come to, multiplied


class _Iterate(NamedTuple):
    x: jax.Array
    residual: jax.Array
    steps: Any
    error: Any  # backward
    change: Any  # the last correction, relative to the solution
    trusted: Any
    done: Any


def refine(
    approximate: Callable[[jax.Array], jax.Array],
    multiply: Callable[[jax.Array], jax.Array],
    magnitude: Callable[[jax.Array], jax.Array],
    b: jax.Array,
    *,
    augmented: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The solution of A x = b, and whether it can be trusted.

    Args:
        approximate: Applies an approximate inverse of A.
        multiply: Applies A.
        magnitude: Applies |A|, the absolute values of its entries.
        b: The right-hand side.
        augmented: Whether A is the augmented system of a least-squares problem. Its residual
            says little about the error, so only the corrections count.
    """
    eps = float(jnp.finfo(b.dtype).eps)
    underflow = float(jnp.finfo(b.dtype).tiny) / eps
    goal = min(SETTLED, eps**0.5) if augmented else SETTLED
    unit = power_of_two(norm(b)).astype(b.dtype)  # a tiny b's residual would underflow
    b *= 1 / unit
    size = norm(b)

    def improve(last: _Iterate) -> _Iterate:
        correction = approximate(last.residual)
        x, first = last.x + correction, last.steps == 0
        residual = b - multiply(x)
        sums = magnitude(abs(x)) + abs(b)
        missed, terms = norm(residual), norm(sums)
        error = _ratio(missed, terms)
        change = jnp.where(first, 1, _ratio(norm(correction), norm(x)))
        # One small correction may be luck, as the residual is mostly rounding noise by then.
        drift = change * last.change
        doubtful = augmented | (jnp.maximum(missed, eps * terms) > eps**0.5 * size)
        # The largest values hide a row that is small, and a point source whose effect spreads.
        doubtful |= (abs(residual) > eps**0.5 * sums + underflow).any()
        doubtful |= eps**0.5 * sums.sum() > abs(b).sum()
        plausible = augmented | (_ratio(missed, size) < 1)
        trusted = plausible & (error <= eps**0.5) & (~doubtful | (drift <= SETTLED))
        shrinking = (last.steps < 2) | (change < last.change / 2)
        go_on = (error > ROUNDING * eps) & (error < last.error / 2)
        go_on |= plausible & doubtful & shrinking & (drift > goal)
        go_on &= jnp.isfinite(error) & (last.steps + 1 < MAX_STEPS)
        return _Iterate(x, residual, last.steps + 1, error, change, trusted, ~go_on)

    # The first solve is a step from zero, so that `approximate` is compiled only once.
    one = jnp.ones_like(size)
    start = _Iterate(jnp.zeros_like(b), b, 0, jnp.inf * one, one, False, False)
    end = lax.while_loop(lambda iterate: ~iterate.done, improve, start)
    return end.x * unit, end.trusted


def norm(array: jax.Array) -> jax.Array:
    """The largest absolute value. NaN counts as infinite, as not every backend's max keeps it."""
    return jnp.where(jnp.isnan(array), jnp.inf, abs(array)).max(initial=0)


def probe(size: int, dtype: np.dtype) -> jax.Array:
    """A fixed vector of irregular values between 1 and 2 in size, made in the program."""
    index = lax.iota(np.uint32, size) + np.uint32(1)
    for _ in range(2):
        index = (index ^ (index >> 15)) * np.uint32(0x9E3779B1)
    values = 1 + (index >> 8).astype(dtype) / 2**24
    return values * jnp.exp(6j * values) if dtype.kind == "c" else values


def power_of_two(size: jax.Array) -> jax.Array:
    """A power of two near `size` that has a reciprocal. Scaling by it rounds nothing."""
    info = jnp.finfo(size.dtype)
    size = size.clip(16 * info.tiny, info.max / 16)
    return lax.reduce_precision(size, info.nexp, mantissa_bits=0)


def _ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """a / b, where 0 / 0 is 0 and an overflow in b can't pass for a small ratio."""
    return jnp.where(a == 0, 0, jnp.where(jnp.isfinite(b), a / b, jnp.inf))
