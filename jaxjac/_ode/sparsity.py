"""The pattern of a term, and from it that of the stage matrix I - γhJ."""

import dataclasses
import functools
from typing import Any

import diffrax
import equinox as eqx
import jax

from .._color import Coloring
from .._errors import ModeError, SparsityError, warn
from .._pattern import Pattern, is_full_band, union
from .._space import PyTree, Space
from .._transforms import jacobian_sparsity
from .flat import Flat

SMALL = 32  # a dense Jacobian of up to this many unknowns is nothing to warn of


@dataclasses.dataclass(frozen=True)
class Sparsity:
    """A term's pattern. One that the user gave is checked against each Jacobian."""

    pattern: Pattern | Coloring
    given: bool

    @staticmethod
    def of(sparsity: Any) -> "Sparsity | None":
        """From anything that `sparsity=` takes."""
        if isinstance(sparsity, Sparsity | None):
            return sparsity
        as_is = isinstance(sparsity, Coloring) and sparsity.mode != "symmetric"
        return Sparsity(sparsity if as_is else Pattern.from_matrix(sparsity), given=True)

    def require_fit(self, y: PyTree) -> None:
        n, shape = Space.of(y).size, Pattern.from_matrix(self.pattern).shape
        if shape != (n, n):
            raise SparsityError(
                f"sparsity= has shape {shape}, but the state has {n} elements. Pass the {n} × {n} "
                "pattern of the vector field's Jacobian in y, flattened as by ravel_pytree, or "
                "leave it out to have it detected. The backward pass of BacksolveAdjoint has a "
                "larger state, so it needs a solver of its own: BacksolveAdjoint(solver=...)."
            )

    def of_stages(self, flat: Flat) -> "Sparsity":
        """The pattern of I - γhJ on `flat`'s vectors."""
        return dataclasses.replace(self, pattern=_shifted(self.pattern, flat))


def detect(term: diffrax.AbstractTerm, t: Any, y: PyTree, args: PyTree) -> Sparsity:
    """The pattern for all times, states and floating-point arrays in `term` and `args`."""
    # As in diffrax, what isn't an array is static: the field may branch on a Python float.
    arrays, static = eqx.partition((term, args), eqx.is_array)

    def increment(y: PyTree, t0: jax.Array, t1: jax.Array, arrays: PyTree) -> PyTree:
        term, args = eqx.combine(arrays, static)
        # Leaves only: the floats of a state that is an Equinox module are all unknowns.
        y = jax.tree.unflatten(treedef, y)
        return jax.tree.leaves(term.vf_prod(t0, y, args, term.contr(t0, t1)))

    leaves, treedef = jax.tree.flatten(y)
    try:
        pattern = jacobian_sparsity(increment, leaves, t, t, arrays, mode="fwd")
    except ModeError as error:
        error.add_note("An implicit ODE solver needs forward mode, so only custom_jvp will do.")
        raise
    n = pattern.shape[0]
    if n > SMALL and 2 * pattern.nnz > n * n:
        warn(
            f"The {n} × {n} Jacobian of this vector field has {pattern.nnz} entries, so each step "
            "factors a dense matrix. jaxjac.explain(lambda y: f(t0, y, args), y0) names the lines "
            "that make it so. A matrix in args counts as full, whatever zeros it has: close over "
            "it, or pass a BCOO. If a dense Jacobian is expected, pass the pattern as sparsity=."
        )
    return Sparsity(pattern, given=False)


@functools.lru_cache(maxsize=16)
def _shifted(given: Pattern | Coloring, flat: Flat) -> Pattern | Coloring:
    pattern = own = Pattern.from_matrix(given)
    if not (is_full_band(pattern) and 0 in pattern.diagonals):
        pattern = union(pattern, Pattern.banded(flat.space.size, 0, 0))
    if flat.real.size > flat.space.size:
        pattern = Pattern.from_matrix(pattern.to_scipy()[flat.owners][:, flat.owners])
    return given if pattern == own else pattern
