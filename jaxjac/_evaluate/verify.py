"""`check=True`: one more pass, to see that the pattern misses nothing."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from .._operators import Operator
from .passes import Passes

TRIALS = 8  # that measure rounding errors

_MESSAGE = (
    "jaxjac: check=True found that the sparsity pattern misses an entry of the Jacobian. If you "
    "passed sparsity=, widen it, or leave it out to have the pattern detected."
)


def verified(operator: Operator, passes: Passes, linear: bool) -> Operator:
    """The same operator, which raises at run time if it disagrees with the derivative."""
    mode = next(iter(passes.sides))
    oriented = operator if mode == "fwd" else operator.T
    missed = (_product_differs if linear else _counts_differ)(oriented, passes, mode)
    if operator.pattern.nnz:
        return eqx.error_if(operator, missed, _MESSAGE)
    # With no values to hang the check on, only an effect keeps it in the program.
    jax.debug.callback(lambda _: None, eqx.error_if(missed, missed, _MESSAGE))
    return operator


def _product_differs(operator: Operator, passes: Passes, mode: str) -> jax.Array:
    size, real = passes.sides[mode].source.size, jnp.finfo(passes.dtype).dtype

    def probe(seed: Any) -> jax.Array:
        """Eighths up to four, which add exactly in any floating-point type."""
        return jax.random.randint(jax.random.key(seed), (size,), 8, 32).astype(real) / 8

    def gap(vector: jax.Array) -> jax.Array:
        return passes.push(mode, vector)[1] - operator._apply(vector.astype(passes.dtype))

    errors = abs(gap(probe(0)))
    allowed = jnp.finfo(real).eps ** 0.5 * jax.tree.map(abs, operator)._apply(probe(0))

    def is_beyond_rounding() -> jax.Array:
        """Terms may have cancelled inside the function, or been rounded to fewer bits.

        What a missing entry adds to the gap is linear in the probe, and rounding isn't.
        """

        def trial(seed: jax.Array) -> jax.Array:
            u, v = probe(2 * seed + 1), probe(2 * seed + 2)
            a, b, both = lax.map(gap, jnp.stack([u, v, u + v]))
            return 8 * abs(a + b - both)

        noise = lax.map(trial, jnp.arange(TRIALS)).max(0)
        # In one row the trials may come out exact by chance, so the noisy rows share one bound.
        return jnp.any(errors > allowed + jnp.max(noise, initial=0, where=noise > allowed))

    return lax.cond(jnp.any(errors > allowed), is_beyond_rounding, lambda: jnp.array(False))


def _counts_differ(operator: Operator, passes: Passes, mode: str) -> jax.Array:
    """A rule that isn't linear has no meaningful product, so count each column's nonzeros."""
    places = jnp.arange(passes.sides[mode].source.size)
    count = lambda values: jnp.count_nonzero(jnp.abs(values) > 0)
    counts = lax.map(lambda j: count(passes.push(mode, places == j)[1]), places)
    return counts.sum() > count(operator._entries())
