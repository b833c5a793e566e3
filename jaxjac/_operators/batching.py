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
            f"This Jacobian's values have shape {values.shape}, with an axis behind their own. "
            "Batch axes must lead: use out_axes=0. For a derivative of the Jacobian, return its "
            "array of values, or todense(), in place of the Jacobian itself."
        )
    return tuple(values.shape[:split])


@jax.tree_util.register_pytree_node_class
class BatchableBCOO(sparse.BCOO):
    """A BCOO whose shape follows the batch axes of its data.

    A plain one holds its whole shape as pytree metadata, and so comes out of `pmap` or `lax.map`
    without the new axis.
    """

    def __init__(self, args: tuple[Any, Any], **options: Any):
        super().__init__(args, **options)
        self._marker = new_marker(self.shape[: self.n_batch])
        flags = self.indices_sorted, self.unique_indices
        self._static = self.shape[self.n_batch :], self.n_dense, *flags

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return (self.data, self.indices, self._marker), self._static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Any) -> "BatchableBCOO":
        self = object.__new__(cls)
        self.data, self.indices, self._marker = leaves
        self.shape, dense, self.indices_sorted, self.unique_indices = self._static = static
        # JAX also unflattens placeholders, such as axis numbers.
        if all(getattr(leaf, "ndim", 0) for leaf in (self.data, self._marker)):
            own = self.data.shape[-1 - dense :]
            self.shape = batch_shape(self._marker, self.data, own) + self.shape
        return self
