"""What small problems pay: calls at n = 100 beside dense `jax.jacfwd`, and the import.

Usage: python -m benchmarks.overhead
"""

import functools
import statistics
import subprocess
import sys
import timeit
import warnings

import jax

import jaxjac

from .problems import JACOBIANS

SIZES = {"tridiagonal": 100, "bidiagonal": 100, "brusselator_2d": 7, "minimal_surface": 10}
SIZES |= {"weno": 100, "convolution": 6}
IMPORT = (
    "import time, jax, lineax; start = time.perf_counter(); import jaxjac; "
    "print(time.perf_counter() - start)"
)


def microseconds(jacobians, arguments, number):
    """For each function, the median of 15 batches of calls, taken in turns."""
    calls = [lambda f=f: jax.block_until_ready(f(*arguments)) for f in jacobians]
    rounds = [[timeit.timeit(call, number=number) for call in calls] for _ in range(16)]
    return [1e6 * statistics.median(times) / number for times in zip(*rounds[1:], strict=True)]


def main():
    warnings.simplefilter("ignore", jaxjac.SparsityWarning)  # so small a convolution is wide
    print("| problem | unknowns | jitted, µs | dense | not jitted, µs | dense |")
    print(f"|{' --- |' * 6}")
    for name, size in SIZES.items():
        f, x, args = JACOBIANS[name](size)
        pair = jaxjac.sparse_jacfwd(f), jax.jacfwd(f)
        measure = functools.partial(microseconds, arguments=(x, *args))
        times = *measure(map(jax.jit, pair), number=300), *measure(pair, number=3)
        print(f"| `{name}` | {x.size} | {' | '.join(f'{time:.0f}' for time in times)} |")
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5)]
    print(f"\nimport jaxjac, after jax and lineax: {statistics.median(imports):.2f} s")


if __name__ == "__main__":
    main()
