"""From a pullback to blocks: walk back from each gradient, and keep a product's operands.

A gradient that the walk doesn't recognize is computed as it stands, so the result is always exact.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._space import cast, is_inexact
from .._trace import Op
from . import moves
from .blocks import Block
from .pullback import Pullback
from .terms import Term

SAVING = 2  # terms take more operations than a dense block, so they must be this many times smaller
_SAME_ORDER = "reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy", "name"


class _Unrecognized(Exception):
    """The gradient is not a sum of terms."""


def factor(pullback: Pullback, seeds: jax.Array, dtype: Any) -> tuple[Block, ...]:
    """The blocks of one sample, with a row for each seed. Their arrays lack the axis n."""
    flat, count = pullback.inlined(), len(seeds)
    stretches = [v for leaf in flat.program.outputs for v in _stretches(flat, leaf)]
    plans = {v: _operands(flat, v, count, dtype) for v in stretches}
    if all(plan is None for plan in plans.values()):  # then checkpoints may as well stay whole
        flat, stretches = pullback, list(pullback.program.outputs)
        plans = dict.fromkeys(stretches)
    needed = (u for v, plan in plans.items() for u in ([v] if plan is None else plan))
    values = flat.evaluate(needed, seeds)

    def block(v: int) -> Block:
        size = flat.types[v].size
        if plans[v] is not None:
            return Block(None, _Walk(flat, values.__getitem__, dtype).block(v, count), size)
        rows = cast(values[v], dtype).reshape(len(values[v]), size)
        return Block(jnp.broadcast_to(rows, (count, size)), (), size)

    return tuple(block(v) for v in stretches if flat.types[v].size)


def _stretches(pullback: Pullback, v: int) -> list[int]:
    """The parts of a gradient that lie end to end, as for a vector that the model unravels."""
    op = pullback.makers.get(v)
    if (
        op
        and op.name in ("concatenate", "stack")
        and not op.params.get("dimension", op.params.get("axis"))
    ):
        return [part for u in op.inputs for part in _stretches(pullback, u)]
    return [v]


def _operands(pullback: Pullback, v: int, count: int, dtype: Any) -> set[int] | None:
    """The variables that the terms of `v` are made from; None if it is better held dense."""
    operands = set()

    def read(u: int) -> jax.Array:
        operands.add(u)
        like = pullback.types[u]
        return jnp.zeros((count if u in pullback.seeded else 1, *like.shape), like.dtype)

    with contextlib.suppress(_Unrecognized):
        terms = jax.eval_shape(lambda: _Walk(pullback, read, dtype).block(v, count))
        stored = sum(term.right.size + (not term.is_sparse) * term.left.size for term in terms)
        if SAVING * stored <= count * pullback.types[v].size:
            return operands
    return None


class _Walk:
    """Finds the terms of a variable. `read` gives a variable's value, with the axis o."""

    def __init__(self, pullback: Pullback, read: Callable[[int], jax.Array], dtype: Any):
        self.pullback, self.read, self.dtype = pullback, read, dtype
        self.budget = 8 * len(pullback.program.ops) + 8  # paths can multiply where they rejoin

    def block(self, v: int, count: int) -> tuple[Term, ...]:
        return moves.merged(self.terms(v, 0), count)

    def terms(self, v: int, depth: int) -> list[Term]:
        found, pending = [], [v]
        while pending:  # sums are as long as an unrolled loop, so they don't recurse
            v, self.budget = pending.pop(), self.budget - 1
            op, like = self.pullback.makers.get(v), self.pullback.types[v]
            if self.pullback.is_zero(v) or not like.size:
                continue
            is_real = is_inexact(like.dtype) and like.dtype.kind != "c"
            if op is None or not is_real or self.budget < 0 or depth > 64:
                raise _Unrecognized
            if op.name in ("add", "add_any") and self._keeps_size(op, *op.inputs):
                pending += op.inputs
                continue
            for term in self._through(op, v, functools.partial(self.terms, depth=depth + 1)):
                if term is None:
                    raise _Unrecognized
                found.append(term)
        return found

    def _through(self, op: Op, v: int, terms: Callable[[int], list[Term]]) -> Iterator[Term | None]:
        name, params, inputs = op.name, op.params, op.inputs
        shapes = [self.pullback.types[u].shape for u in inputs]
        if name == "dot_general":
            x, y = map(self._numbers, inputs)
            yield moves.outer(x, y, params["dimension_numbers"])
        elif name == "scatter-add":
            yield from terms(inputs[0])
            clip = params["mode"] == lax.GatherScatterMode.CLIP
            indices, updates = self.read(inputs[1]), self._numbers(inputs[2])
            yield moves.scattered(op.shape, indices, updates, params["dimension_numbers"], clip)
        elif name == "dynamic_update_slice" and op.shape and self.pullback.is_zero(inputs[0]):
            axes = tuple(range(len(op.shape)))
            starts = jnp.stack(jnp.broadcast_arrays(*map(self.read, inputs[2:])), -1)
            numbers = lax.ScatterDimensionNumbers(axes, (), axes)
            yield moves.scattered(op.shape, starts, self._numbers(inputs[1]), numbers, True)
        elif name == "transpose":
            for term in terms(inputs[0]):
                yield moves.transposed(term, shapes[0], params["permutation"])
        elif name in (*_SAME_ORDER, "reduce_sum") and self._keeps_size(op, inputs[0]):
            yield from (
                [None] if params.get("dimensions") and name == "reshape" else terms(inputs[0])
            )
        elif name == "neg":
            for term in terms(inputs[0]):
                yield moves.scaled(term, jnp.array(-1, self.dtype), op.shape, operator.mul)
        elif name in ("mul", "div"):
            swap = name == "mul" and inputs[1] in self.pullback.seeded
            x, scale = inputs[::-1] if swap else inputs
            if scale in self.pullback.seeded or not self._keeps_size(op, x):
                raise _Unrecognized
            apply = operator.mul if name == "mul" else operator.truediv
            for term in terms(x):
                yield moves.scaled(term, self._numbers(scale)[0], op.shape, apply)
        else:
            for u, corner in self._placements(op, v):
                shape, target = self.pullback.types[u].shape, self.pullback.types[v].shape
                widths = [(c, t - s - c) for c, s, t in zip(corner, shape, target, strict=True)]
                yield from (moves.padded(term, shape, widths) for term in terms(u))

    def _placements(self, op: Op, v: int) -> list[tuple[int, Any]]:
        """For an operation that pads, cuts or joins: where each operand's corner lands in `v`."""
        params, first = op.params, op.inputs[0] if op.inputs else v
        along = lambda axis, offset: [offset * (a == axis) for a in range(len(op.shape))]
        if op.name == "pad" and self.pullback.is_zero(op.inputs[1]):
            if not any(interior for _, _, interior in params["padding_config"]):
                return [(first, [low for low, _, _ in params["padding_config"]])]
        elif op.name == "slice" and math.prod(params["strides"] or ()) == 1:
            return [(first, [-start for start in params["start_indices"]])]
        elif op.name == "split":
            return [(first, along(params["axis"], -sum(params["sizes"][: op.outputs.index(v)])))]
        elif op.name == "concatenate":
            axis = params["dimension"]
            offsets = np.cumsum([0, *(self.pullback.types[u].shape[axis] for u in op.inputs)])
            return [(u, along(axis, int(offsets[i]))) for i, u in enumerate(op.inputs)]
        raise _Unrecognized

    def _numbers(self, v: int) -> jax.Array:
        return cast(self.read(v), self.dtype)

    def _keeps_size(self, op: Op, *inputs: int) -> bool:
        return all(self.pullback.types[v].size == op.types[0].size for v in inputs)
