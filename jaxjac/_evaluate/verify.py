"""`check=True`: one more pass, to see that the pattern misses nothing."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._operators import Operator
from .._space import is_inexact
from .passes import Passes

_MESSAGE = (
    "jaxjac: check=True found that the sparsity pattern misses an entry of the Jacobian. If you "
    "passed sparsity=, widen it, or leave it out to have the pattern detected."
)


def verified(operator: Operator, passes: Passes, linear: bool) -> Operator:
    """The same operator, which raises at run time if it disagrees with the derivative."""
    mode = next(iter(passes.sides))
    oriented = operator if mode == "fwd" else operator.T
    missed = (_product_differs if linear else _counts_differ)(oriented, passes, mode)
    return eqx.error_if(operator, jax.lax.stop_gradient(missed), _MESSAGE)


def _product_differs(operator: Operator, passes: Passes, mode: str) -> jax.Array:
    side, dtype = passes.sides[mode], passes.dtype
    leaves = [leaf for leaf in (*side.source.leaves, *side.target.leaves) if is_inexact(leaf.dtype)]
    eps = max((float(jnp.finfo(leaf.dtype).eps) for leaf in leaves), default=0.0)
    probe = jax.random.uniform(jax.random.key(0), (side.source.size,), np.float32, 0.5, 1.5)
    _, want = passes.push(mode, probe)
    got = operator._apply(probe.astype(dtype))
    sizes = jax.tree.map(jnp.abs, operator)._apply(probe.astype(jnp.finfo(dtype).dtype))
    # A row's own terms set its rounding error, unless larger ones cancelled on the way to it.
    largest = jnp.max(sizes, initial=0, where=jnp.isfinite(sizes))
    return jnp.any(jnp.abs(got - want) > eps**0.5 * sizes + 16 * eps * largest)


def _counts_differ(operator: Operator, passes: Passes, mode: str) -> jax.Array:
    """A rule that isn't linear has no meaningful product, so count each column's nonzeros."""
    places = jnp.arange(passes.sides[mode].source.size)
    count = lambda values: jnp.count_nonzero(jnp.abs(values) > 0)
    counts = jax.lax.map(lambda j: count(passes.push(mode, places == j)[1]), places)
    return counts.sum() > count(operator._entries())
