"""The file that holds a coloring: one .npz of plain arrays. docs/coloring.md gives its layout."""

import os
import secrets
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from .._errors import SparsityError
from .._pattern import Pattern, from_csr, full_band, is_full_band

VERSION = 1
_NAMES = ("column_colors", "row_colors")
_SIDES_USED = {
    "fwd": (True, False),
    "rev": (False, True),
    "both": (True, True),
    "symmetric": (True, False),
}
# What NumPy and zipfile raise for bytes that aren't an intact archive of the expected arrays.
_DAMAGE = (
    ValueError,
    KeyError,
    TypeError,
    EOFError,
    OSError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)

Sides = tuple[np.ndarray | None, np.ndarray | None] | None  # None: the cyclic coloring


def write(path: str | os.PathLike[str], pattern: Pattern, mode: str, sides: Sides) -> None:
    """Write to a neighboring file and rename it, so that no reader meets half a file."""
    arrays: dict[str, Any] = {"jaxjac_coloring": VERSION, "mode": mode, "shape": pattern.shape}
    if is_full_band(pattern):
        arrays["diagonals"] = pattern.diagonals.start, pattern.diagonals.stop
    else:
        arrays |= {"indptr": pattern.indptr, "indices": pattern.columns}
    for name, colors in zip(_NAMES, sides or (None, None), strict=True):
        if colors is not None:
            arrays[name] = colors
    partial = Path(f"{os.fspath(path)}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            np.savez_compressed(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[Pattern, str, Sides]:
    """The arguments of `write`, well formed. Whether the colors suit the pattern isn't checked."""
    name = os.fspath(path)
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                version = int(_integers(arrays, "jaxjac_coloring", ()))
                if version <= VERSION:
                    return _parse(arrays)
        except _DAMAGE as error:
            raise SparsityError(
                f"{name!r} is truncated or damaged, or wasn't written by Coloring.save ({error}). "
                "Check the path, or color the pattern and save it again."
            ) from error
    raise SparsityError(
        f"{name!r} has format version {version}, and this jaxjac reads up to {VERSION}. Upgrade "
        "jaxjac, or color the pattern and save it again."
    )


def _parse(arrays: Mapping[str, np.ndarray]) -> tuple[Pattern, str, Sides]:
    pattern, mode = _parse_pattern(arrays), str(arrays["mode"])
    present = tuple(name in arrays for name in _NAMES)
    if mode in _SIDES_USED and mode != "both" and not any(present):
        return pattern, mode, None
    if present != _SIDES_USED.get(mode):
        raise ValueError(f"its arrays don't match its mode, {mode!r}")
    columns, rows = (
        _integers(arrays, name, (size,), range(-1, size)) if name in arrays else None
        for name, size in zip(_NAMES, pattern.shape[::-1], strict=True)
    )
    return pattern, mode, (columns, rows)


def _parse_pattern(arrays: Mapping[str, np.ndarray]) -> Pattern:
    m, n = _integers(arrays, "shape", (2,), range(2**31)).tolist()
    if "diagonals" in arrays:
        return full_band((m, n), range(*_integers(arrays, "diagonals", (2,)).tolist()))
    indptr = _integers(arrays, "indptr", (m + 1,))
    indices = _integers(arrays, "indices", (indptr[-1],), range(n))
    if indptr[0] != 0 or (np.diff(indptr) < 0).any():
        raise ValueError("indptr doesn't rise from 0")
    matrix = scipy.sparse.csr_array((np.ones(indices.size, bool), indices, indptr), (m, n))
    if not matrix.has_canonical_format:
        raise ValueError("a row's indices aren't increasing")
    return from_csr((m, n), indptr, indices)


def _integers(
    arrays: Mapping[str, np.ndarray], name: str, shape: tuple[int, ...], within: range | None = None
) -> np.ndarray:
    array = np.asarray(arrays[name])
    if array.dtype.kind != "i" or array.shape != shape:
        raise ValueError(f"{name} has the wrong type or shape")
    if within is not None and ((array < within.start) | (array >= within.stop)).any():
        raise ValueError(f"{name} is out of range")
    return array
