"""The way in: check the request, and take the cheapest method that answers it."""

import functools
from typing import Any

import numpy as np

from .._errors import SparsityError
from .._kernel import kernel
from .._pattern import Pattern, is_full_band
from .bounds import lower_bound
from .coloring import Coloring, cyclic, from_colors

MODES = ("fwd", "rev", "auto", "symmetric")
EFFORTS = ("fast", "auto", "best")


def color(pattern: Any, mode: str = "fwd", effort: str = "auto") -> Coloring:
    """Group the columns or rows of a pattern into as few derivative passes as can be found."""
    for name, value, known in ("mode", mode, MODES), ("effort", effort, EFFORTS):
        if not isinstance(value, str) or value not in known:
            raise SparsityError(f"color got {name}={value!r}. Choose one of {known}.")
    return _color(Pattern.from_matrix(pattern), mode, effort)


@functools.lru_cache(maxsize=16)
def _color(pattern: Pattern, mode: str, effort: str) -> Coloring:
    if mode == "auto":
        return min((_color(pattern, m, effort) for m in MODES[:2]), key=lambda c: c.num_colors)
    if mode == "symmetric" and pattern != pattern.T:
        raise SparsityError('mode="symmetric" needs a symmetric pattern. Use mode="fwd".')
    bound = lower_bound(pattern, "rev" if mode == "rev" else "fwd")
    if is_full_band(pattern) or bound == len(pattern.diagonals):
        return cyclic(pattern, mode)
    a, b = (pattern.T, pattern) if mode == "rev" else (pattern, pattern.T)
    used = np.diff(b.indptr) > 0
    if bound == used.sum():
        colors = np.where(used, used.cumsum() - 1, -1)
    else:
        steps = int((np.diff(a.indptr) ** 2).sum())
        colors = kernel(_greedy, steps)(a.indptr, a.columns, b.indptr, b.columns)
    return from_colors(pattern, mode, *((None, colors) if mode == "rev" else (colors, None)))


def _greedy(ap: np.ndarray, ai: np.ndarray, bp: np.ndarray, bi: np.ndarray) -> np.ndarray:
    colors = np.full(bp.size - 1, -1, np.int32)
    taken = np.full(bp.size + 1, -1, np.int32)
    for j in range(colors.size):
        for p in range(bp[j], bp[j + 1]):
            for q in range(ap[bi[p]], ap[bi[p] + 1]):
                taken[colors[ai[q]]] = j
        if bp[j] < bp[j + 1]:
            c = 0
            while taken[c] == j:
                c += 1
            colors[j] = c
    return colors
