"""Color the columns of a pattern so that no row has a color twice: cheapest methods first."""

import numpy as np

from .._pattern import Pattern
from .bounds import lower_bound
from .coloring import count, cyclic_colors, stack
from .lattice import lattice_colorings
from .search import Search, until
from .split import only


def color_columns(pattern: Pattern, effort: str, bordered: bool = True) -> np.ndarray:
    """The color of each column, numbered from 0 without gaps, or -1 if it is empty.

    `bordered` says whether to look for columns that are in every row.
    """
    bound = lower_bound(pattern, "fwd")
    if bound == len(pattern.diagonals):
        return cyclic_colors(pattern, axis=1)
    search = Search(pattern, effort)
    used = search.heights > 0
    if bound in (1, search.used.size):
        return np.where(used, (np.cumsum(used) - 1) % bound, -1)

    # A column that is in every row needs its own color, and would hide the structure of the rest.
    # Rows with one entry are left out, as any color suits them.
    shared = np.diff(pattern.indptr) > 1
    if bordered and search.heights.max() >= shared.sum():
        pattern = only(pattern, rows=shared)
        border = np.bincount(pattern.columns, minlength=used.size) == shared.sum()
        if border.any():
            rest = color_columns(only(pattern, columns=~border), effort, bordered=False)
            colors = stack(rest, np.where(border, np.cumsum(border) - 1, -1))
            return np.where(used, np.maximum(colors, 0), -1)

    return _searched(search, bound, seam_cost=1 if effort == "best" else 2)


def _searched(search: Search, bound: int, seam_cost: int) -> np.ndarray:
    formulas, perfect = lattice_colorings(search.pattern, bound, seam_cost)
    found = [c for colors in formulas if (c := search.mend(colors, bound)) is not None]

    # Seams and boundaries force a few colors on any method, so a formula that comes near the bound
    # is kept if it is perfect without them, or if it beats the plain orders.
    by_formula = min(map(count, found), default=np.inf)
    near = by_formula <= bound + max(2, bound // 3) and not search.thorough
    if by_formula > bound and not (near and perfect):
        found += until(bound, search.static_orders())
        best = min(found, key=count)
        if count(best) > bound and not (near and by_formula < min(map(count, found[-2:]))):
            found += until(bound, search.dynamic_orders(count(best)))
            return search.squeeze(search.recolor(min(found, key=count), bound), bound)
    return min(found, key=count)
