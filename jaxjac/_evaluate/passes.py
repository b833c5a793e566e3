"""A derivative, split into the work that all passes share and the work of one pass."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._trace import NEW_REFS, Derivative, Program, Side, execute


class Passes:
    """Making one runs the shared work: the primal computation, and the residuals."""

    def __init__(
        self, derivative: Derivative, values: Mapping[int, Any], pins: Mapping[int, Any], dtype: Any
    ):
        self.sides, self.pins, self.dtype = derivative.sides, pins, dtype
        self._known = {**values, **derivative.inner_constants}
        self.has_refs = derivative.has_refs
        self._kept, ops = derivative.kept, derivative.program.ops

        owner = {v: mode for mode, side in self.sides.items() for v in side.seeds}
        own: dict[str | None, list[Any]] = {None: [], **{mode: [] for mode in self.sides}}
        for op in ops:
            mode = next((owner[v] for v in op.inputs if v in owner), None)
            if op.name in NEW_REFS:
                (mode,) = self.sides  # each pass may write to it, so each needs its own
            if mode:
                owner.update(dict.fromkeys(op.outputs, mode))
            own[mode].append(op)

        # A JVP's loops and branches hold the primal too, so a pass may yield some of what is kept.
        self._late = [v for v in derivative.kept if v in owner]
        self._programs = {
            mode: Program.build(_some(side.seeds), own[mode], [*self._late, *_some(side.results)])
            for mode, side in self.sides.items()
        }
        self.is_split = not self._late and not any(
            op.bodies for mode in self.sides for op in own[mode]
        )
        wanted = {*derivative.program.outputs}.union(
            *(x.constants() for x in self._programs.values())
        )
        shared = sorted(v for v in wanted if v not in owner and v not in self._known)
        results = execute(Program.build((), own[None], shared), (), self._known, pins)
        self._known.update(zip(shared, results, strict=True))

    def push(self, mode: str, seed: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        """One pass, from a flat seed to its flat image, beside the primal values that it yields."""
        side = self.sides[mode]
        seeds = [
            self._known[zero] + seed[start:stop].reshape(leaf.shape).astype(leaf.dtype)
            for zero, leaf, (start, stop) in zip(
                side.zeros, side.source.leaves, side.source.bounds, strict=True
            )
            if zero is not None
        ]
        outputs = execute(self._programs[mode], seeds, self._known, self.pins)
        return outputs[: len(self._late)], self._ravel(side, outputs[len(self._late) :])

    def kept(self, late: list[jax.Array] | None) -> list[jax.Array]:
        """What the call keeps, given the primal values of a pass if one is at hand."""
        if late is None and self._late:
            mode, side = next(iter(self.sides.items()))
            late, _ = self.push(mode, jnp.zeros(side.source.size, bool))
        known = self._known | dict(zip(self._late, late or (), strict=True))
        return [jnp.asarray(known[v]) for v in self._kept]

    def _ravel(self, side: Side, results: list[jax.Array]) -> jax.Array:
        fresh = iter(results)
        leaves = [
            jnp.zeros(leaf.shape, self.dtype) if v is None else next(fresh)
            for v, leaf in zip(side.results, side.target.leaves, strict=True)
        ]
        return side.target.ravel(leaves, self.dtype)


def _some(variables: tuple[int | None, ...]) -> list[int]:
    return [v for v in variables if v is not None]
