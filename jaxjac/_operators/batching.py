"""Keeping track of the axes that `vmap`, `pmap` and `lax.map` add to a result.

Shapes alone can't tell a leading batch axis from a trailing one: a batch of n diagonal n × n
Jacobians has values of shape (n, n) either way. So each result carries a marker, an empty array of
shape (0,). It gains the same axes as the values do, and they lead only if its zero is still last.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

from .._errors import SparsityError


def new_marker(batch: tuple[int, ...] = ()) -> jax.Array:
    return jnp.zeros((*batch, 0), np.float32)


def batch_shape(marker: Any, values: Any, core: tuple[int, ...]) -> tuple[int, ...]:
    """The axes that `values` has ahead of its own shape, `core`."""
    split = values.ndim - len(core)
    if marker.shape[-1] != 0 or split < 0 or values.shape[split:] != core:
        raise SparsityError(
            f"This Jacobian's values have shape {values.shape}, which is not {core} behind batch "
            "axes. Batch axes must lead: use out_axes=0, and for a derivative of the Jacobian "
            "differentiate J.values or J.todense() in place of J."
        )
    return tuple(values.shape[:split])


@jax.tree_util.register_pytree_node_class
class BatchableBCOO(sparse.BCOO):
    """A BCOO whose shape follows the batch axes of its data.

    A plain one holds its whole shape as pytree metadata, and so comes out of `pmap` or `lax.map`
    without the new axis.
    """

    @classmethod
    def build(cls, data: jax.Array, indices: Any, shape: tuple[int, ...]) -> "BatchableBCOO":
        """A matrix of `shape` for each row of `data`; `indices` are sorted and unique."""
        batch = data.shape[:-1]
        indices = jnp.broadcast_to(indices, batch + indices.shape)
        return cls.tree_unflatten(shape, (data, indices, new_marker(batch)))

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[int, ...]]:
        return (self.data, self.indices, self._marker), self._core

    @classmethod
    def tree_unflatten(cls, core: tuple[int, ...], leaves: Any) -> "BatchableBCOO":
        self = object.__new__(cls)
        self.data, self.indices, self._marker = leaves
        self._core = self.shape = core
        self.indices_sorted = self.unique_indices = True
        # JAX also unflattens placeholders, such as axis numbers.
        if all(getattr(leaf, "ndim", 0) for leaf in (self.data, self._marker)):
            self.shape = batch_shape(self._marker, self.data, self.data.shape[-1:]) + core
        return self

    _marker: Any
    _core: tuple[int, ...]
