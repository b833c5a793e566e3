"""Colors and CPU seconds on structured patterns, and on a folder of real ones.

    python benchmarks/coloring.py [FOLDER]

FOLDER holds NAME.npz files (`scipy.sparse.save_npz`) and an index.json that maps each NAME to
known counts: {"fwd": {"asdex": 13, "best": 12}, "rev": ..., "symmetric": ...}, any of the three.
Every coloring is checked before it is reported.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.sparse
import scipy.spatial

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for the tests' patterns

from jaxjac import Pattern
from jaxjac._color import color, lower_bound
from tests.color import patterns
from tests.color.patterns import box, cross, stencil
from tests.color.validator import validate_large


def delaunay(nodes):
    """The mesh of random points in a square, which are numbered in no useful order."""
    corners = scipy.spatial.Delaunay(np.random.default_rng(0).random((nodes, 2))).simplices
    return patterns.from_entries((nodes, nodes), corners.repeat(3), np.tile(corners, 3).ravel())


STRUCTURED = [
    ("tridiagonal, 2²²", "fwd", lambda: Pattern.banded(2**22, 1, 1)),
    ("periodic tridiagonal, 10⁶", "fwd", lambda: patterns.ring(10**6, 3)),
    ("WENO ring, 2¹⁸", "fwd", lambda: patterns.ring(2**18, 6)),
    ("5-point, 1000²", "fwd", lambda: stencil((1000, 1000), cross(2))),
    ("9-point, 1000²", "fwd", lambda: stencil((1000, 1000), box(2))),
    ("7-point, 100³", "fwd", lambda: stencil((100, 100, 100), cross(3))),
    ("periodic 5-point, 1009²", "fwd", lambda: stencil((1009, 1009), cross(2), periodic=True)),
    ("periodic Brusselator, 2 × 512²", "fwd", lambda: patterns.two_species(512)),
    ("periodic Brusselator, 2 × 509²", "fwd", lambda: patterns.two_species(509)),
    ("5 × 5 convolution, 3 × 128²", "fwd", lambda: patterns.convolution(128)),
    ("shuffled triangles, 257²", "fwd", lambda: patterns.triangles(257)),
    ("shuffled triangles, 1000²", "fwd", lambda: patterns.triangles(1000)),
    ("shuffled triangles on a torus, 1000²", "fwd", lambda: patterns.triangles(1000, True)),
    ("Delaunay mesh, 10⁶", "fwd", lambda: delaunay(10**6)),
    ("arrowhead, 10⁵", "auto", lambda: patterns.arrowhead(10**5)),
    ("arrowhead, 10⁵", "symmetric", lambda: patterns.arrowhead(10**5)),
    ("arrowhead, 10⁶", "fwd", lambda: patterns.arrowhead(10**6)),
    ("arrowhead, 10⁶", "auto", lambda: patterns.arrowhead(10**6)),
]

FIRST_CALL = """
import time
from benchmarks.coloring import Pattern, color, patterns
pattern = Pattern.from_matrix(patterns.triangles(257))
start = time.process_time()
color(pattern)
print(f"{time.process_time() - start:.2f}")
"""


def measure(matrix, mode, effort="auto"):
    """The number of colors, a lower bound and the CPU seconds."""
    pattern = Pattern.from_matrix(matrix)
    start = time.process_time()
    coloring = color(pattern, mode, effort)
    seconds = time.process_time() - start
    validate_large(coloring)
    return coloring.num_colors, lower_bound(pattern, mode), seconds


def structured():
    print("| pattern | mode | colors | lower bound | CPU s |\n| --- | --- | --- | --- | --- |")
    for name, mode, build in STRUCTURED:
        colors, bound, seconds = measure(build(), mode)
        print(f"| {name} | {mode} | {colors} | {bound} | {seconds:.2f} |", flush=True)


def first_call():
    with tempfile.TemporaryDirectory() as cache:
        for state in "empty", "filled":
            seconds = subprocess.check_output(
                [sys.executable, "-c", FIRST_CALL],
                cwd=sys.path[0],
                env={**os.environ, "NUMBA_CACHE_DIR": cache},
                text=True,
            )
            print(f"New process, numba's cache {state}, 257² triangles: {seconds.strip()} CPU s")


def collection(folder):
    print("| matrix | mode | asdex | best known | default | best effort | lower bound |")
    print("| --- " * 7 + "|")
    results = []
    for name, known in json.loads((folder / "index.json").read_text()).items():
        matrix = scipy.sparse.load_npz(folder / f"{name}.npz")
        for mode in (mode for mode in ("fwd", "rev", "symmetric") if mode in known):
            default, bound, seconds = measure(matrix, mode)
            best, _, best_seconds = measure(matrix, mode, "best")
            counts = known[mode]["asdex"], known[mode]["best"], default, best, bound
            results.append((*counts, seconds, best_seconds))
            if len(set(counts[:4])) > 1:
                print(f"| {name} | {mode} | {' | '.join(map(str, counts))} |", flush=True)
    asdex, known, default, best, bound, seconds, best_seconds = np.array(results).T
    print(f"\n{len(results)} figures; those where the first four counts agree are not listed.")
    for effort, ours, times in ("default", default, seconds), ("best", best, best_seconds):
        print(
            f"{effort}: below asdex {sum(ours < asdex)} times, above {sum(ours > asdex)}; below "
            f"the best known {sum(ours < known)}, above {sum(ours > known)}; at the lower bound "
            f"{sum(ours == bound)}; longest {times.max():.2f} CPU s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="real patterns, with an index.json")
    folder = parser.parse_args().folder
    first_call()
    for mode in "fwd", "symmetric":  # load the compiled loops, which first_call has timed
        color(patterns.triangles(30, periodic=True), mode)
    print()
    structured()
    if folder:
        print()
        collection(folder)
