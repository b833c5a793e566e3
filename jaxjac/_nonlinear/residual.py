"""The user's function, and its Jacobian's pattern, found before optimistix hides its indices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._color import Coloring
from .._errors import ModeError, SparsityError, warn
from .._modes import first_supported, try_mode
from .._pattern import Pattern
from .._space import PyTree, is_inexact
from .._trace import Call
from .._transforms import jacobian_sparsity

LARGE = 512  # rows and columns, from which a quarter of the dense cost gets a warning


class Jacobian(NamedTuple):
    sparsity: Pattern | Coloring
    has_forward_mode: bool


@dataclasses.dataclass(eq=False)
class Residual:
    """What a call says about its function. Nothing is traced until `jacobian` is asked for."""

    fn: Callable[..., Any]
    y0: PyTree
    args: PyTree
    has_aux: bool
    sparsity: Any
    options: dict[str, Any] | None

    @property
    def may_reverse(self) -> bool:
        return self.options is not None and self.options.get("jac") == "bwd"

    @functools.cached_property
    def jacobian(self) -> Jacobian:
        try:
            return Jacobian(self._sparsity("fwd"), True)
        except TypeError as error:
            if not (self.may_reverse or isinstance(error, ModeError)):
                raise
        return Jacobian(self._sparsity("rev"), False)

    def _sparsity(self, mode: str) -> Pattern | Coloring:
        # As in optimistix, only arrays are traced: a Python float may steer Python code.
        arrays, static = eqx.partition((self.fn, self.args), eqx.is_array)

        def function(y: PyTree, arrays: PyTree) -> PyTree:
            fn, args = eqx.combine(arrays, static)
            return fn(y, args)

        inputs = jax.tree.map(_as_float, self.y0), arrays
        call = Call.of(function, inputs, {}, 0, self.has_aux)
        if self.sparsity is None:
            pattern = jacobian_sparsity(function, *inputs, has_aux=self.has_aux, mode=mode)
            _warn_if_dense(pattern, call)
            return pattern
        pattern = Pattern.from_matrix(self.sparsity)
        traced, _ = first_supported(call, (mode,))
        m, n = traced.derivative.outputs.size, traced.derivative.inputs.size
        if pattern.shape != (m, n):
            raise SparsityError(
                f"sparsity= has shape {pattern.shape}, but the function maps {n} unknowns to {m} "
                "residuals. Pass the pattern of its own Jacobian, with pytrees flattened as by "
                "ravel_pytree, or leave it out to have it detected."
            )
        is_usable = isinstance(self.sparsity, Coloring) and self.sparsity.mode != "symmetric"
        return self.sparsity if is_usable else pattern


def _as_float(leaf: Any) -> jax.Array:
    dtype = jnp.result_type(leaf)
    return jnp.asarray(leaf, dtype if is_inexact(dtype) else jnp.result_type(float))


def _warn_if_dense(pattern: Pattern, call: Call) -> None:
    m, n = pattern.shape
    if min(m, n) < LARGE:
        return
    lengths = np.diff(pattern.indptr)
    if 4 * pattern.nnz >= m * n:
        warn(
            f"The {m} × {n} Jacobian is {pattern.nnz / (m * n):.0%} full, so it is factored as a "
            "dense matrix. jaxjac.explain(fn, y0, args) shows what fills it. A matrix in args "
            "counts as full, whatever zeros it has: close over it, or pass a BCOO. If the Jacobian "
            "must be dense, call optimistix directly."
        )
    elif 4 * int(lengths.max()) >= n and try_mode(call, "rev") is None:
        warn(
            f"Residual {lengths.argmax()} depends on {lengths.max()} of the {n} unknowns, and the "
            "function has no reverse mode, so it takes a forward pass for each of them. That costs "
            "as much as a dense Jacobian. If a lax.while_loop is the cause, use lax.scan instead."
        )
