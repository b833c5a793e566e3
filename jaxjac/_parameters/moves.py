"""Making a term from an operation's operands, and carrying it through the operations after it.

Here a term belongs to one sample, so its arrays lead with the axis o. A function returns None where
the result is no term.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .blocks import index_dtype
from .terms import Layout, Term, ravel, unravel


def outer(x: jax.Array, y: jax.Array, dimension_numbers: Any) -> Term | None:
    """The term of a `dot_general`."""
    contracted, batch = dimension_numbers
    if batch[0]:
        return None
    factors, sizes = [], []
    for operand, summed in zip((x, y), contracted, strict=True):
        free = [axis for axis in range(operand.ndim - 1) if axis not in summed]
        factors.append(_grouped(operand, summed, free))
        sizes.append([operand.shape[1 + axis] for axis in free])
    axes, split = tuple(range(sum(map(len, sizes)))), len(sizes[0])
    return Term(factors[0], factors[1], Layout((*sizes[0], *sizes[1]), axes[:split], axes[split:]))


def scattered(
    shape: tuple[int, ...], indices: jax.Array, updates: jax.Array, numbers: Any, clip: bool
) -> Term:
    """The term of a `scatter_add` into zeros. Axes that each update covers whole go right."""
    narrow = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    wide = [axis for axis in range(len(shape)) if axis not in narrow]
    along = dict(zip(wide, numbers.update_window_dims, strict=True))  # the axis of the updates
    window = [updates.shape[1 + along[a]] if a in along else 1 for a in range(len(shape))]
    right = tuple(axis for axis in wide if window[axis] == shape[axis])
    left = tuple(axis for axis in range(len(shape)) if axis not in right)

    # The k products lie on a grid: the axes of the indices, then those within a window.
    listed = [axis for axis in range(updates.ndim - 1) if axis not in along.values()]
    partial = [axis for axis in left if axis in along]
    counted = listed + [along[axis] for axis in partial]
    grid = (len(indices), *(updates.shape[1 + axis] for axis in counted))
    dtype = index_dtype(math.prod(shape))
    where = [jnp.zeros(grid, dtype) for _ in shape]
    for axis, source in zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    ):
        where[axis] = lax.broadcasted_iota(dtype, grid, 1 + source)
    for number, axis in enumerate(partial):
        where[axis] = lax.broadcasted_iota(dtype, grid, 1 + len(listed) + number)
    kept = jnp.ones(grid, bool)
    for number, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        start = indices[..., number].reshape(indices.shape[:-1] + (1,) * len(partial))
        clipped = jnp.clip(start, 0, min(shape[axis] - window[axis], jnp.iinfo(start.dtype).max))
        kept &= clip | (start == clipped)  # as in XLA, a window that sticks out is dropped whole
        where[axis] += clipped.astype(dtype)

    layout, flat = Layout(shape, left, right), (grid[0], math.prod(grid[1:]))
    rows = ravel([where[axis] for axis in left], layout.sizes(left)) + jnp.zeros(grid, dtype)
    values = _grouped(updates, counted, [along[axis] for axis in right])
    return Term(rows.reshape(flat), jnp.where(kept.reshape(*flat, 1), values, 0), layout)


def whole(array: jax.Array) -> Term:
    """Any array as a sparse term that lists all of its rows."""
    axes = tuple(range(array.ndim - 1))
    layout = Layout(array.shape[1:], axes[:1], axes[1:])
    rows = jnp.arange(layout.p, dtype=index_dtype(array.size))
    return Term(rows[None], _grouped(array, layout.left, layout.right), layout)


def transposed(term: Term, shape: tuple[int, ...], permutation: Sequence[int]) -> Term | None:
    if (layout := _fitted(term.layout, shape)) is None:
        return None
    left, right = (tuple(list(permutation).index(axis) for axis in axes) for axes in layout[1:])
    return dataclasses.replace(term, layout=Layout(layout.sizes(permutation), left, right))


def padded(term: Term, shape: tuple[int, ...], widths: Sequence[tuple[int, int]]) -> Term | None:
    """With so many zeros before and after each axis. A negative width cuts."""
    if (old := _fitted(term.layout, shape)) is None:
        return None
    new = old._replace(shape=tuple(int(n + sum(w)) for n, w in zip(shape, widths, strict=True)))

    def pad(factor: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        config = [(0, 0, 0)] * 2 + [(*widths[axis], 0) for axis in axes]
        array = factor.reshape(factor.shape[:2] + old.sizes(axes))
        return _grouped(
            lax.pad(array, np.zeros((), array.dtype), config), [0], range(1, 1 + len(axes))
        )

    right = pad(term.right, old.right)
    if not term.is_sparse:
        return Term(pad(term.left, old.left), right, new)
    where, kept = [], jnp.ones(term.left.shape, bool)
    for axis, index in zip(old.left, unravel(term.left, old.sizes(old.left)), strict=True):
        moved = index + int(widths[axis][0])
        where.append(jnp.clip(moved, 0, new.shape[axis] - 1))
        kept &= where[-1] == moved
    rows = ravel(where, new.sizes(new.left)) + 0 * term.left
    return Term(rows, jnp.where(kept[..., None], right, 0), new)


def scaled(term: Term, scale: jax.Array, shape: tuple[int, ...], apply: Any) -> Term | None:
    """`apply(term, scale)` entry by entry: a product or a quotient. `scale` has no axis o."""
    if scale.size == 1:
        scale = scale.reshape(())
    elif term.is_sparse:
        scale = term.layout.fold(jnp.broadcast_to(scale, shape))[term.left]
    else:
        return None
    return dataclasses.replace(term, right=apply(term.right, scale))


def merged(terms: Sequence[Term], outputs: int) -> tuple[Term, ...]:
    """The same sum in few terms and, where possible, one layout."""
    groups: dict[Any, list[Term]] = {}
    for term in terms:
        left, right = term.left, term.right
        layout = _fitted(term.layout, tuple(size for size in term.layout.shape if size != 1))
        assert layout is not None
        if not term.is_sparse and 0 in layout.right:  # tied weights: W and its transpose
            left, right, layout = right, left, Layout(layout.shape, layout.right, layout.left)
        if term.is_sparse or len(left) < outputs:
            right = jnp.broadcast_to(right, (outputs, *right.shape[1:]))
        key = layout, term.is_sparse, len(left), len(right)
        groups.setdefault(key, []).append(Term(left, right, layout))
    join = lambda *factors: jnp.concatenate(factors, 1)
    return tuple(jax.tree.map(join, *group) for group in groups.values())


def _grouped(array: jax.Array, first: Sequence[int], second: Sequence[int]) -> jax.Array:
    """(o, ...) to three axes: o, all of `first` and all of `second`, which don't count o."""
    groups = [[1 + axis for axis in axes] for axes in (first, second)]
    sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
    return array.transpose(0, *groups[0], *groups[1]).reshape(len(array), *sizes)


def _fitted(layout: Layout, shape: tuple[int, ...]) -> Layout | None:
    """The layout for `shape`, if that differs from its own only in axes of length one."""
    old, new = ([a for a, size in enumerate(s) if size != 1] for s in (layout.shape, shape))
    if layout.sizes(old) != tuple(shape[axis] for axis in new):
        return None
    renamed = dict(zip(old, new, strict=True))
    left, right = (tuple(renamed[a] for a in axes if a in renamed) for axes in layout[1:])
    return Layout(shape, tuple(a for a in range(len(shape)) if a not in new) + left, right)
