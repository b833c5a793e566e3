"""Choose among forward passes, reverse passes, and both.

Dense rows are cheap in reverse and dense columns forward. Setting either aside, and choosing
again for what is left, splits the pattern into parts that get passes of their own. Compare
Coleman and Verma, "The efficient computation of sparse Jacobian matrices using automatic
differentiation" (1998).
"""

import numpy as np

from .._pattern import Pattern
from .bounds import lower_bound
from .coloring import count, stack
from .columns import color_columns
from .split import only, splits

Sides = tuple[np.ndarray, np.ndarray]  # colors of the columns and of the rows; -1 for no pass


def color_both(pattern: Pattern, effort: str) -> Sides:
    """The colors with the fewest passes. Ties go to forward mode, then to reverse mode."""
    bounds = lower_bound(pattern, "fwd"), lower_bound(pattern, "rev")
    mixed = _mixed(pattern, min(bounds), effort)
    best: Sides | None = None
    fewest = np.inf, 0
    for side in sorted((0, 1), key=bounds.__getitem__):
        if (bounds[side], side) > fewest or (mixed and _pays(_passes(mixed), bounds[side])):
            continue
        if best is not None and pattern == pattern.T:
            continue
        sides = [np.full(size, -1, np.int32) for size in pattern.shape[::-1]]
        sides[side] = color_columns(pattern.T if side else pattern, effort)
        if (count(sides[side]), side) < fewest:
            best, fewest = (sides[0], sides[1]), (count(sides[side]), side)
    if mixed and _pays(_passes(mixed), fewest[0]):
        return mixed
    assert best is not None
    return best


def _mixed(pattern: Pattern, bound: int, effort: str) -> Sides | None:
    """The most promising split, if its bounds clearly beat `bound`, which is one side's."""
    if not _pays(lower_bound(pattern, "auto"), bound):
        return None
    options = (
        (heights.max() + np.diff(matrix.indptr)[~dense].max(), flip, dense)
        for flip, matrix in enumerate((pattern, pattern.T))
        for dense, heights in splits(matrix)
    )
    estimate, flip, dense = min(options, key=lambda option: option[0], default=(bound, 0, None))
    if dense is None or not _pays(estimate, bound):
        return None
    matrix = pattern.T if flip else pattern
    columns, rows = color_both(only(matrix, rows=~dense), effort)
    rows = stack(rows, color_columns(only(matrix, rows=dense).T, effort))
    return (rows, columns) if flip else (columns, rows)


def _pays(mixed: int, single: float) -> bool:
    """Mixing costs a second derivative program, so it must save two passes and one in five."""
    return mixed + 2 <= single and 5 * mixed <= 4 * single


def _passes(sides: Sides) -> int:
    return sum(map(count, sides))
