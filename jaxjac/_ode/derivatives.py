"""Control over which parts of a step are differentiated."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from .._space import PyTree


def constant(tree: PyTree) -> PyTree:
    """`stop_gradient` for a pytree that holds more than arrays."""
    arrays, static = eqx.partition(tree, eqx.is_array)
    return eqx.combine(lax.stop_gradient(arrays), static)


def undifferentiated(function: Callable[[], PyTree]) -> PyTree:
    """`function()`, which no derivative looks into, whatever it closes over."""
    return constant(eqx.filter_closure_convert(function))()


def guarded(step: Callable[[], jax.Array]) -> jax.Array:
    """`step()`, with a derivative of zero unless all of it is finite.

    A rejected step gets a cotangent of zero, but that times its NaN would be NaN for everything
    that it closes over.
    """
    return _guarded(eqx.filter_closure_convert(step))


@eqx.filter_custom_jvp
def _guarded(step: Callable[[], jax.Array]) -> jax.Array:
    return step()


@_guarded.def_jvp
def _guarded_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (step,), (tangent,) = primals, tangents
    is_moving = jax.tree.map(lambda x: x is not None, tangent, is_leaf=lambda x: x is None)
    moving, fixed = eqx.partition(step, is_moving, is_leaf=lambda x: x is None)
    value, push = jax.linearize(lambda moving: eqx.combine(moving, fixed)(), moving)
    finite = jnp.isfinite(value).all()
    mask = lambda x: jnp.where(finite, x, jnp.zeros_like(x))
    return value, mask(push(jax.tree.map(mask, tangent)))
