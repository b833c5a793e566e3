"""Take the fullest rows out of a pattern, so that each part can be colored in its own way."""

from collections.abc import Iterator

import numpy as np

from .._pattern import Pattern, from_csr


def only(
    pattern: Pattern, rows: np.ndarray | None = None, columns: np.ndarray | None = None
) -> Pattern:
    """The entries in the rows and columns that these masks select. The shape stays."""
    kept = np.ones(pattern.nnz, bool) if rows is None else rows[pattern.rows]
    if columns is not None:
        kept &= columns[pattern.columns]
    indptr = np.concatenate([[0], np.cumsum(kept)])[pattern.indptr]
    return from_csr(pattern.shape, indptr, pattern.columns[kept])


def splits(pattern: Pattern) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Ever larger masks of the fullest rows, and how many of those rows each column meets.

    Rows within a factor of √2 in length go together, so there are few splits to try.
    """
    lengths = np.diff(pattern.indptr)
    levels = np.frexp(np.square(lengths, dtype=float))[1].astype(np.uint8)
    of_entries, heights = levels.repeat(lengths), np.zeros(pattern.shape[1], np.int64)
    for level in np.unique(levels[lengths > 0])[:0:-1]:
        members = pattern.columns[of_entries == level]
        heights = heights + np.bincount(members, minlength=heights.size)
        yield levels >= level, heights
