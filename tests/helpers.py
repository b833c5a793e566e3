import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from jax.experimental import sparse

from jaxjac import sparse_jacfwd, sparse_jacrev

MODES = pytest.mark.parametrize(
    "transform, dense",
    [(sparse_jacfwd, jax.jacfwd), (sparse_jacrev, jax.jacrev)],
    ids=["fwd", "rev"],
)
FORMATS = pytest.mark.parametrize("format", ["operator", "tridiagonal", "banded", "bcoo", "dense"])


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape))


def stencil(x):
    """Tridiagonal and not symmetric."""
    padded = jnp.pad(x, 1)
    return jnp.sin(padded[2:]) * x + 4 * x - padded[:-2] ** 2


def ring(x):
    """Tridiagonal with corners."""
    return jnp.sin(jnp.roll(x, -1)) * x + 4 * x - jnp.roll(x, 1) ** 2


def densify(jacobian):
    """Any format as the dense transform's pytree."""
    is_sparse = lambda x: isinstance(x, sparse.BCOO | lx.AbstractLinearOperator)
    return jax.tree.map(lambda x: x.todense() if is_sparse(x) else x, jacobian, is_leaf=is_sparse)


def assert_same(got, want):
    """The same pytree, shapes and dtypes, and the same values up to rounding."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    leaves = jax.tree.leaves(want)
    eps = max(float(jnp.finfo(x.dtype).eps) for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact))
    for a, b in zip(jax.tree.leaves(got), leaves, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        tolerance = eps**0.75
        np.testing.assert_allclose(np.array(a, complex), np.array(b, complex), tolerance, tolerance)
