"""Pytrees of arrays seen as flat vectors, in `ravel_pytree`'s order."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any


@dataclasses.dataclass(frozen=True)
class Space:
    """The structure, shapes and dtypes of a pytree. Hashable."""

    treedef: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @staticmethod
    def of(tree: PyTree) -> "Space":
        """The space of a pytree of arrays, Python scalars or `ShapeDtypeStruct`s."""
        leaves, treedef = jax.tree.flatten(tree)
        types = (x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in leaves)
        return Space(treedef, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types))

    @functools.cached_property
    def bounds(self) -> list[tuple[int, int]]:
        """Where each leaf starts and stops in the flat vector."""
        return list(itertools.pairwise([0, *itertools.accumulate(x.size for x in self.leaves)]))

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.leaves)

    @property
    def dtype(self) -> np.dtype:
        """A dtype that holds every leaf that can be differentiated."""
        return promote(leaf.dtype for leaf in self.leaves)

    @property
    def structure(self) -> PyTree:
        return self.treedef.unflatten(self.leaves)

    def ravel(self, leaves: Sequence[Any], dtype: Any) -> jax.Array:
        """Join the leaves, cast to `dtype`, into one vector."""
        parts = [unsharded(cast(leaf, dtype)).ravel() for leaf in leaves]
        return jnp.concatenate(parts) if parts else jnp.zeros(0, dtype)

    def unravel(self, vector: jax.Array) -> PyTree:
        """Cut a vector into a pytree of this space."""
        return self.treedef.unflatten(
            cast(vector[start:stop].reshape(leaf.shape), leaf.dtype)
            for (start, stop), leaf in zip(self.bounds, self.leaves, strict=True)
        )


def is_inexact(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jnp.inexact))


def promote(dtypes: Iterable[Any]) -> np.dtype:
    """The dtype that holds all inexact `dtypes`, whatever promotion rules are switched on."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*filter(is_inexact, dtypes), float)


def cast(array: Any, dtype: Any) -> jax.Array:
    """Convert to `dtype`, taking the real part if that isn't complex, as JAX's transforms do."""
    if getattr(array, "dtype", None) == jax.dtypes.float0:
        return jnp.zeros(array.shape, dtype)
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        array = jnp.real(array)
    return jax.lax.convert_element_type(array, dtype)


def is_sharded(aval: Any) -> bool:
    """Whether it lies along a mesh's explicit axes, where JAX can't type slices and gathers."""
    spec = aval.sharding.spec if isinstance(aval, jax.core.ShapedArray) else jax.P()
    return bool(spec.unreduced or spec.reduced or any(spec))


def unsharded(array: jax.Array) -> jax.Array:
    """The array, replicated along those axes."""
    aval = jax.typeof(array)
    return jax.reshard(array, aval.sharding.update(spec=jax.P())) if is_sharded(aval) else array
