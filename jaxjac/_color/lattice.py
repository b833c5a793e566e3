"""Stencils: find the grid that the columns lie on, and color it by a formula.

Everything is guessed from a sample of rows, and then checked on all of them. For the formulas see
Goldfarb and Toint, "Optimal estimation of Jacobian and Hessian matrices that arise in finite
difference calculations" (1984).
"""

import functools
import itertools
import math

import numpy as np

from .._pattern import Pattern
from .coloring import alone, compact, count

_WIDEST = 512  # entries in a row
_SAMPLE = 2**15  # entries
_WORK = 2**20  # elements of an array of trials


def lattice_colorings(
    pattern: Pattern, bound: int, seam_cost: int
) -> tuple[list[np.ndarray], bool]:
    """Up to two colorings by formula, and whether a formula is optimal away from boundaries.

    The first coloring is meant to fit all rows. The second fits the bulk but not periodic seams
    or odd boundaries, and is given only if it saves more than `seam_cost` colors. Both have -1
    wherever they fail.
    """
    if bound > _WIDEST or (grid := _find_grid(pattern, bound)) is None:
        return [], False
    shape, stencils, in_bulk = grid
    steps = _steps(stencils, shape)
    boxes = _boxes(shape, steps)
    palettes = range(bound, min(2 * bound, bound + 15, math.prod(map(count, boxes))) + 1)
    whole = _linear(shape, steps, palettes)
    if whole is None:
        whole = functools.reduce(_combine, boxes).ravel()
    found = [whole] if count(whole) <= 2 * bound else []
    common = stencils[in_bulk]
    bulk = _linear(shape, _steps(common, shape), palettes) if count(whole) > bound else whole
    if bulk is not None and count(bulk) + seam_cost < count(whole):
        found.append(bulk)
    has_fullest = (common[:, -1] != common[:, 0]).any()
    perfect = bulk is not None and count(bulk) == bound and bool(has_fullest)
    return [_checked(pattern, colors) for colors in found], perfect


def _find_grid(
    pattern: Pattern, width: int
) -> tuple[tuple[int, ...], np.ndarray, np.ndarray] | None:
    """The grid's shape, the columns of one row of each kind, and which kinds are common.

    Rows are of one kind when they are shifted copies. None if there are too many kinds.
    """
    divisors = _divisors(pattern.shape[1])
    table = _sample(pattern, width, divisors)
    anchors, offsets = table[:, 0], table - table[:, :1]
    if np.unique(offsets).size > 32 * width:
        return None
    keys = offsets.view((np.void, offsets.strides[0])).ravel()  # far quicker to sort than lines
    _, firsts, kinds, repeats = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    if firsts.size > max(32, len(table) // 2) or firsts.size * width**2 > 8 * _WORK:
        return None
    shape = _grid_shape(divisors, anchors, kinds, offsets[firsts])
    return shape, table[firsts], 4 * repeats >= repeats.max()


def _divisors(n: int) -> np.ndarray:
    small = np.arange(1, math.isqrt(n) + 1)
    small = small[n % small == 0]
    return np.union1d(small, n // small)


def _sample(pattern: Pattern, width: int, divisors: np.ndarray) -> np.ndarray:
    """The columns of some rows, a row to a line, padded with the row's first column.

    Besides random rows, it has those at every place where an axis could end. They refute false
    axes, and show the boundaries and seams of true ones.
    """
    indptr, random = pattern.indptr, np.random.default_rng(0)
    rows, size = np.flatnonzero(np.diff(indptr) > 1), _SAMPLE // width
    if rows.size > size:
        ends = np.zeros(pattern.shape[1], bool)
        ends[divisors - 1] = ends[divisors % ends.size] = ends[-divisors] = True
        at_ends = np.searchsorted(indptr, np.flatnonzero(ends[pattern.columns]), "right") - 1
        at_ends = random.permutation(np.unique(at_ends))[: 8 * size]
        rows = np.union1d(random.choice(rows, size), at_ends)
    entries = indptr[rows, None] + np.arange(width)
    entries = np.where(entries < indptr[rows + 1, None], entries, entries[:, :1])
    return pattern.columns[entries].astype(np.int64)


def _grid_shape(
    divisors: np.ndarray, anchors: np.ndarray, kinds: np.ndarray, offsets: np.ndarray
) -> tuple[int, ...]:
    """The finest grid on which rows of one kind (with the same `offsets`) look alike too.

    A divisor of the number of columns is the stride of an axis if adding an offset to a row's
    anchor (its first column) carries over it either in all rows of a kind or in none.
    """
    order = np.argsort(kinds)
    anchors, starts = anchors[order], np.searchsorted(kinds[order], np.arange(len(offsets)))
    strides = [1]
    for stride in divisors[1:-1].tolist():
        if stride % strides[-1] == 0:
            lowest, highest = (
                extreme.reduceat(anchors % stride, starts)[:, None] + offsets % stride >= stride
                for extreme in (np.minimum, np.maximum)
            )
            if np.array_equal(lowest, highest):
                strides.append(stride)
    return tuple(b // a for a, b in itertools.pairwise([*strides, int(divisors[-1])]))[::-1]


def _steps(table: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The distinct vectors between two grid points that share a line of `table`."""
    # On a grid twice as long each way, a vector is determined by its flat length.
    sizes = np.array(shape)
    roomy, center = 2 * sizes - 1, sizes - 1
    points = np.ravel_multi_index(np.unravel_index(table, shape), roomy)
    first, second = np.triu_indices(table.shape[1], 1)
    lengths = np.unique(np.abs(points[:, second] - points[:, first]))
    ends = lengths[lengths > 0] + np.ravel_multi_index(center, roomy)
    return np.stack(np.unravel_index(ends, roomy), 1) - center


def _boxes(shape: tuple[int, ...], steps: np.ndarray) -> list[np.ndarray]:
    """For each axis, the place of each index within runs that are longer than any step.

    Around a ring the runs are made as equal as can be, so any length closes without a seam.
    """
    places = []
    for size, lengths in zip(shape, np.abs(steps).T, strict=True):
        index, runs = np.arange(size), size // (np.minimum(lengths, size - lengths).max() + 1)
        places.append(min(index % (lengths.max() + 1), index * runs % size // runs, key=count))
    return places


def _combine(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    return np.add.outer(outer * count(inner), inner)


def _linear(shape: tuple[int, ...], steps: np.ndarray, palettes: range) -> np.ndarray | None:
    """Colors `a · index % k` with `a · step % k` never 0, for the first such k in `palettes`."""
    last = len(shape) - 1 - (steps != 0).argmax(1)
    steps = steps[:, ::-1]  # innermost axis first; `last` is the last that each step moves along
    for k in palettes:
        # Extend all the partial vectors `a` an axis at a time. Multiplying `a` by a unit only
        # renames colors, so its first element may as well divide k.
        found = np.zeros((1, 0), np.int64)
        for axis in range(len(shape)):
            choices = np.arange(k) if axis else _divisors(k)
            due = steps[last == axis] % k
            found = found[: _WORK // (k * len(due) + 1) + 1]
            sums = (found @ due[:, :axis].T)[:, None] + np.outer(choices, due[:, axis])
            old, new = np.nonzero((sums % k).all(2))
            found = np.column_stack([found[old], choices[new]])[:1024]
        if len(found):
            terms = (a * np.arange(size) % k for a, size in zip(found[0, ::-1], shape, strict=True))
            return functools.reduce(np.add.outer, terms).ravel() % k
    return None


def _checked(pattern: Pattern, colors: np.ndarray) -> np.ndarray:
    """`colors`, with -1 for every column that is empty or meets its own color in a row."""
    colors = colors.astype(np.int32)
    kept = np.zeros(colors.size, bool)
    kept[pattern.columns] = True
    kept[pattern.columns[~alone(pattern.rows, colors[pattern.columns])]] = False
    return compact(np.where(kept, colors, -1))
