import jax
import pytest


@pytest.fixture(autouse=True, scope="package")
def quick_compilation():
    """These tests spend their time in LLVM. The one in a subprocess runs fully optimized."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
