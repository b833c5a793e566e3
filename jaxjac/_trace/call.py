"""A user's call, sorted into what is differentiated, what is traced and what is constant."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._errors import SparsityError
from .._space import PyTree, Space, is_inexact


@dataclasses.dataclass(frozen=True)
class Call:
    """`function(x, others)` returns the output to differentiate, and anything else to keep."""

    function: Callable[[PyTree, list[Any]], tuple[PyTree, PyTree]]
    x: PyTree  # the differentiated arguments, without their static leaves
    others: list[Any]  # the other leaves that a pattern must not rely on

    @staticmethod
    def of(
        fun: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        argnums: int | Sequence[int],
        has_aux: bool,
    ) -> "Call":
        """The call of `fun`. What it keeps is the pair of `fun`'s value and its aux."""
        several = isinstance(argnums, Sequence)
        positions = _positions(argnums if isinstance(argnums, Sequence) else [argnums], len(args))
        chosen = tuple(args[i] for i in positions)
        x, x_static = _partition(chosen if several else chosen[0], _is_differentiable)
        rest = [None if i in positions else arg for i, arg in enumerate(args)], kwargs
        leaves, treedef = jax.tree.flatten(rest)
        unknown = jax.tree.leaves(_select(rest, _is_unknown))

        def function(x: PyTree, others: list[Any]) -> tuple[PyTree, PyTree]:
            x, fresh = eqx.combine(x, x_static), iter(others)
            merged = [next(fresh) if u else leaf for leaf, u in zip(leaves, unknown, strict=True)]
            args, kwargs = jax.tree.unflatten(treedef, merged)
            for i, arg in zip(positions, x if several else [x], strict=True):
                args[i] = arg
            result = fun(*args, **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(
                    "With has_aux=True the function must return a pair (output, aux), but it "
                    f"returned {eqx.tree_pformat(result)}. Return a pair, or drop has_aux."
                )
            value, aux = result if has_aux else (result, None)
            return _partition(value, _is_differentiable)[0], (value, aux)

        return Call(function, x, [leaf for leaf, u in zip(leaves, unknown, strict=True) if u])

    def gradient(self, holomorphic: bool = False) -> "Call":
        """The call whose Jacobian is this one's Hessian."""

        def function(x: PyTree, others: list[Any]) -> tuple[PyTree, PyTree]:
            static = []

            def once(x: PyTree) -> tuple[PyTree, PyTree]:
                y, kept = self.function(x, others)
                arrays, rest = eqx.partition(kept, eqx.is_array)
                static.append(rest)
                return y, arrays

            gradient, arrays = jax.jacrev(once, has_aux=True, holomorphic=holomorphic)(x)
            return gradient, eqx.combine(arrays, static[0])

        return dataclasses.replace(self, function=function)


def check_dtypes(
    dense: Callable[..., Any], inputs: Space, outputs: Space | None = None, **options: bool
) -> None:
    """Raise what the transform `dense` raises for these dtypes, by letting it try some scalars."""
    holomorphic = options.get("holomorphic", False)
    if outputs is None:
        output_dtypes = frozenset([np.dtype(np.complex64 if holomorphic else np.float32)])
    else:
        output_dtypes = frozenset(leaf.dtype for leaf in outputs.leaves)
    input_dtypes = frozenset(leaf.dtype for leaf in inputs.leaves)
    _try_dtypes(dense, input_dtypes, output_dtypes, tuple(options.items()))


@functools.cache
def _try_dtypes(dense: Any, inputs: frozenset[Any], outputs: frozenset[Any], options: Any) -> None:
    if dense is jax.jacfwd and not dict(options).get("holomorphic"):
        outputs = frozenset(filter(is_inexact, outputs))  # it doesn't check these
    if inputs and outputs:
        transformed = dense(lambda _: [jnp.zeros((), dtype) for dtype in outputs], **dict(options))
        with jax.numpy_dtype_promotion("standard"):
            jax.eval_shape(transformed, [jax.ShapeDtypeStruct((), dtype) for dtype in inputs])


def _positions(argnums: Sequence[int], count: int) -> list[int]:
    numbers = [operator.index(number) for number in argnums]
    positions = [number % count for number in numbers if -count <= number < count]
    if len(set(positions)) != len(numbers):
        raise SparsityError(
            f"argnums={tuple(numbers)} must name different positional arguments, and the call has "
            f"{count}. Pass the differentiated arguments by position, and name each once."
        )
    return positions


def _is_differentiable(leaf: Any, in_module: bool) -> bool:
    """Outside modules everything counts, so that JAX reports what it can't differentiate."""
    return not in_module or (_is_array(leaf) and is_inexact(leaf.dtype))


def _is_unknown(leaf: Any, in_module: bool) -> bool:
    if not _is_array(leaf):
        return not in_module and isinstance(leaf, float | complex)
    is_raw_key = leaf.dtype == np.uint32 and leaf.shape[-1:] == (2,)
    is_key = is_raw_key or jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return is_key or is_inexact(leaf.dtype) or isinstance(leaf, jax.ShapeDtypeStruct)


def _is_array(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _select(tree: PyTree, test: Callable[[Any, bool], bool]) -> PyTree:
    """`test(leaf, whether it is inside an Equinox module)` in place of each leaf."""

    def visit(node: Any) -> PyTree:
        if isinstance(node, eqx.Module):
            return jax.tree.map(lambda leaf: test(leaf, True), node)
        return test(node, False)

    return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, eqx.Module))


def _partition(tree: PyTree, test: Callable[[Any, bool], bool]) -> tuple[PyTree, PyTree]:
    return eqx.partition(tree, _select(tree, test))
