"""Running the blocks' methods on arrays that are sharded along a mesh's explicit axes."""

from collections.abc import Callable
from typing import Any

import jax


def compiled(function: Callable[..., Any], by_sample: bool = False) -> Callable[..., Any]:
    return jax.jit(function)
