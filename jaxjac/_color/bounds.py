"""Numbers of passes that no coloring can go below."""

import numpy as np

from .._pattern import Pattern, is_full_band


def lower_bound(pattern: Pattern, mode: str) -> int:
    """A cheap lower bound on the passes of any coloring of `pattern` in this mode."""
    if not pattern.diagonals:
        return 0
    if mode == "symmetric":
        return _symmetric_bound(pattern)
    if mode in ("auto", "both"):  # a pass yields at most one entry per row, or one per column
        return -(-pattern.nnz // max(pattern.shape))
    if is_full_band(pattern):
        return min(len(pattern.diagonals), pattern.shape[mode == "fwd"])
    return int((np.diff(pattern.indptr) if mode == "fwd" else np.bincount(pattern.columns)).max())


def _symmetric_bound(pattern: Pattern) -> int:
    # Symmetry saves nothing on 3b + 1 full rows of a band with b diagonals on each side: Coleman
    # and Moré, "Estimation of sparse Hessian matrices and graph coloring problems" (1984).
    n, width = pattern.shape[0], len(pattern.diagonals)
    full = is_full_band(pattern)
    short = np.zeros(0) if full else np.flatnonzero(np.diff(pattern.indptr) < width)
    if np.diff(short, prepend=-1, append=n).max() - 1 > 3 * (width // 2):
        return width
    on_diagonal = n if full else int(np.count_nonzero(pattern.rows == pattern.columns))
    return -(-(pattern.nnz + on_diagonal) // (2 * n))  # one triangle, at n entries a pass
