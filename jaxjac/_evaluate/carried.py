"""A Jacobian from one walk that carries its entries. See `_carry`."""

import itertools

import jax
import jax.numpy as jnp

from .._band import Band
from .._carry import Lanes, Recipe, listed
from .._color import Coloring
from .._space import cast
from .passes import Passes


class Carrier:
    """Gives what a `Compressor` does, without running the coloring's passes."""

    def __init__(self, passes: Passes, coloring: Coloring, recipe: Recipe):
        self.coloring, self.recipe = coloring, recipe
        ((self.mode, side),) = passes.sides.items()
        seeds = passes.seeds(self.mode, lambda start, stop: jnp.ones(stop - start, bool))
        results = recipe.run(passes.programs[self.mode], seeds, passes.known)
        self.lanes: Lanes
        if len(side.results) == 1 and not isinstance(results[0], list):
            self.lanes = cast(results[0], passes.dtype).reshape(side.target.size, -1)
        else:
            rows = itertools.zip_longest(*map(listed, results))
            self.lanes = [passes.ravel(side, parts) for parts in rows]

    def band(self) -> Band:
        assert self.recipe.band is not None
        band = self.recipe.band(self.lanes)
        return band.T if self.mode == "rev" else band

    def entries(self) -> jax.Array:
        if self.recipe.entries is None:
            return self.band().entries(self.coloring.pattern)
        return self.recipe.entries(self.lanes)
