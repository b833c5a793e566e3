"""A BCOO that survives batching. Import this late, as `jax.experimental.sparse` is slow to load."""

from typing import Any

import jax
from jax.experimental import sparse

from .marker import batch_shape, new_marker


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
