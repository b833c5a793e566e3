"""Matrix products and convolutions. Known zeros in one factor thin out the other's tangent."""

import math
from collections.abc import Sequence

import numpy as np

from ..._trace import Op
from .. import host
from ..context import Context, rule
from ..graph import Graph
from ..value import Value


@rule("dot_general")
def dot(context: Context, op: Op, *factors: Value) -> Value:
    contracted, batch = op.params["dimension_numbers"]

    def arrange(array: np.ndarray, side: int) -> np.ndarray:
        """As (batch, contracted, free)."""
        free = [a for a in range(array.ndim) if a not in (*batch[side], *contracted[side])]
        return _grouped(array, batch[side], contracted[side], free)

    terms = []
    for side, x in enumerate(factors):
        if x.slots:
            other, support = factors[1 - side], context.support(factors[1 - side])
            tangent = x.map(lambda slot, side=side: arrange(slot, side))  # type: ignore[misc]
            groups, inner, _ = tangent.shape
            mask = None if support is None else arrange(support, 1 - side)
            term = _contract(context.graph, tangent, mask, other.size // (groups * inner))
            terms.append((term if side else term.map(lambda slot: slot.mT)).reshape(*op.shape))
    return context.graph.union(terms, op.shape)


@rule("conv_general_dilated")
def convolution(context: Context, op: Op, image: Value, kernel: Value) -> Value:
    """A product of the kernel with the image's patches, group by group."""
    params, graph = op.params, context.graph
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    by_batch = params["batch_group_count"] > 1
    groups = params["batch_group_count"] * params["feature_group_count"]
    batch, features, *positions = (op.shape[axis] for axis in result_axes)
    sizes = [kernel.shape[axis] for axis in kernel_axes[2:]]
    rank, count = len(sizes), math.prod(positions)

    def split_image(array: np.ndarray) -> np.ndarray:
        """As (group, batch, channel, *space)."""
        array = array.transpose(image_axes)
        if by_batch:
            return array.reshape(groups, batch, *array.shape[1:])
        return array.reshape(batch, groups, -1, *array.shape[2:]).swapaxes(0, 1)

    def patches(array: np.ndarray) -> np.ndarray:
        """From that to (group, channel and place in the window, batch and position)."""
        layout = (
            params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
        )
        view = host.windows(array, sizes, *layout)
        return _grouped(view, [0], [2, *range(3 + rank, 3 + 2 * rank)], [1, *range(3, 3 + rank)])

    def split_kernel(array: np.ndarray) -> np.ndarray:
        """As (group, channel, place in the window, feature)."""
        array = array.transpose(kernel_axes)
        return np.moveaxis(array.reshape(groups, features // groups, array.shape[1], -1), 1, 3)

    def flat(array: np.ndarray) -> np.ndarray:
        return array.reshape(groups, -1, features // groups)

    def finish(slot: np.ndarray) -> np.ndarray:
        """From (group, feature, batch and position) to the result's layout."""
        slot = slot.reshape(features, batch, *positions).swapaxes(0, 1)
        return slot.transpose(np.argsort(result_axes))

    affordable = kernel.size // features * groups * batch * count <= graph.max_edges
    terms = []
    if image.slots:
        tangent, support = image.map(split_image), context.support(kernel) if affordable else None
        if support is None:  # all channels count, so they can be merged before they are copied
            tangent = graph.reduce(tangent, [2])
        mask = None if support is None else flat(split_kernel(support))
        terms.append(_contract(graph, tangent.map(patches), mask, features // groups).map(finish))
    if kernel.slots:
        tangent, support = kernel.map(split_kernel), context.support(image) if affordable else None
        if support is None:  # the padding is still known to be zero
            tangent = graph.reduce(tangent, [1])
            mask = patches(split_image(np.broadcast_to(True, image.shape))[:, :, :1])
        else:
            mask = patches(split_image(support))
        term = _contract(graph, tangent.map(flat), None if mask.all() else mask, batch * count)
        terms.append(term.map(lambda slot: finish(slot.mT)))
    return graph.union(terms, op.shape)


def _contract(graph: Graph, tangent: Value, mask: np.ndarray | None, width: int) -> Value:
    """Sum a (group, k, n) tangent against a (group, k, width) factor, to (group, width, n)."""
    groups, inner, n = tangent.shape
    if mask is None or np.count_nonzero(mask) * n > graph.max_edges:
        return graph.reduce(tangent, [1]).broadcast((groups, width, n))
    group, _, k = np.nonzero(mask.mT)
    counts = np.count_nonzero(mask, axis=1).ravel()
    return graph.combine(tangent.reshape(-1, n), counts, group * inner + k).reshape(
        groups, width, n
    )


def _grouped(array: np.ndarray, *parts: Sequence[int]) -> np.ndarray:
    """With the axes of each part merged into one."""
    moved = array.transpose([axis for part in parts for axis in part])
    return moved.reshape([math.prod(array.shape[axis] for axis in part) for part in parts])
