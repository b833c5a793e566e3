import collections
import gc
import os

import jax
import pytest

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

# The tests compile thousands of tiny programs. Plainer machine code halves their time, and leaves
# XLA's rewriting of the programs themselves switched on.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """On the second JAX version, CI runs all of detection and every third case of other tests."""
    seen = collections.Counter()
    for item in items:
        if seen[item.function] % 3 and item.path.parent.name != "detect":
            item.add_marker("once")
        seen[item.function] += 1


@pytest.fixture(autouse=True, scope="module")
def spare_the_garbage_collector():
    """JAX's caches grow to millions of objects, and each full collection would walk them all."""
    yield
    gc.collect()
    gc.freeze()
