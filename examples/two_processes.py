"""Newton's method across two processes, each holding half of the unknowns and of the Jacobian.

Usage: python examples/two_processes.py [n]

It starts both on this machine. On a cluster, each host would call `work` itself.
"""

import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg

import jaxjac

PROCESSES = 2


def residual(u, source):
    padded = jnp.pad(u, 1)
    return 3 * u + u**3 - padded[2:] - padded[:-2] - source


@jax.jit
def newton_step(u, source):
    value, J = jaxjac.sparse_jacfwd(residual, format="banded", return_value=True)(u, source)
    step, _ = cg(lambda v: J @ v, value, tol=1e-10)  # products exchange only the edges
    return u - step, J


def work(n, rank, address):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address,
        PROCESSES,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
    source = jax.make_array_from_callback(
        (n,), jax.NamedSharding(mesh, jax.P("x")), lambda part: np.sin(np.arange(n)[part])
    )
    u = 0 * source
    for _ in range(6):
        u, J = newton_step(u, source)

    error = jax.jit(lambda u, source: abs(residual(u, source)).max())(u, source)
    gathers = "all-gather" in newton_step.lower(u, source).compile().as_text()
    if rank == 0:
        shapes = f"{J.bands.shape}, of which here: {J.bands.addressable_data(0).shape}"
        print(f"bands: {shapes}\nall-gather: {gathers}\nresidual: {error:.1e}")


def main(n=2**20):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = ([sys.executable, __file__, str(n), str(rank), address] for rank in range(PROCESSES))
    workers = [subprocess.Popen(line, stdout=subprocess.PIPE, text=True) for line in commands]
    try:
        print(*(worker.communicate(timeout=300)[0] for worker in workers), sep="", end="")
    finally:
        for worker in workers:
            worker.kill()
    if any(worker.returncode for worker in workers):
        sys.exit("A worker failed.")


if __name__ == "__main__":
    if len(sys.argv) == 4:
        work(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    else:
        main(*map(int, sys.argv[1:]))
