"""Numbers of passes that no coloring can go below."""

import numpy as np

from .._pattern import Pattern, is_full_band


def lower_bound(pattern: Pattern, mode: str) -> int:
    """A cheap lower bound on the passes of any coloring of `pattern` in this mode."""
    if not pattern.nnz:
        return 0
    if mode in ("auto", "symmetric"):
        return 1
    if is_full_band(pattern):
        return min(len(pattern.diagonals), pattern.shape[mode == "fwd"])
    return int((np.diff(pattern.indptr) if mode == "fwd" else np.bincount(pattern.columns)).max())
