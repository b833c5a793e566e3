"""Holding a pattern, and the values on it, against dense JAX."""

import jax
import numpy as np

from jaxjac import sparse_jacfwd, sparse_jacrev

TRANSFORMS = {"fwd": (sparse_jacfwd, jax.jacfwd), "rev": (sparse_jacrev, jax.jacrev)}


def surplus(f, x, mode):
    """Assert that the Jacobian is right, and count the pattern's entries that were always zero."""
    sparse, dense = TRANSFORMS[mode]
    rng = np.random.default_rng(5)
    points = [x, *(rng.normal(size=x.shape) * (0.5, 1, 2)[k % 3] for k in range(64))]
    ours, theirs = jax.jit(sparse(f)), jax.jit(dense(f))
    wanted = np.array([np.asarray(theirs(point)) for point in points])
    finite = np.isfinite(wanted)
    for point, want, where in zip(points[:7], wanted, finite, strict=False):
        np.testing.assert_allclose(ours(point).to_scipy().toarray()[where], want[where], 1e-7, 1e-9)
    seen, pattern = (finite & (wanted != 0)).any(0), ours(x).pattern.to_scipy().toarray()
    assert not (seen & ~pattern).any()
    return int((pattern & ~seen).sum())
