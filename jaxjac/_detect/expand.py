"""From a tangent's nodes to the seeds that they stand for."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from .._kernel import kernel
from .graph import Graph, Group
from .value import Value

SMALL = 64  # a set of at most this many seeds is written out, so that no row retraces its making


class Sets(NamedTuple):
    """A sorted set of nodes for each element, as in CSR."""

    indptr: np.ndarray
    nodes: np.ndarray

    def equals(self, other: "Sets") -> bool:
        return all(map(np.array_equal, self, other))


class TooDense(Exception):
    """The sets are over the limit. `row` is one of the largest seen so far."""

    def __init__(self, row: int):
        self.row = row


def expand(graph: Graph, value: Value, floor: int, limit: int) -> Sets:
    """For each element, the nodes below `floor` that it reaches; at most `limit` in all."""
    roots = np.stack([slot.ravel() for slot in value.slots or [value.slot(0)]], axis=1)
    if roots.max(initial=0) >= floor:
        return _Search(graph, roots, floor).run(limit)
    roots.sort(axis=1)
    keep = roots != 0
    keep[:, 1:] &= roots[:, 1:] != roots[:, :-1]
    counts = sum(keep.T, np.zeros(len(roots), np.int8))
    if counts.sum(dtype=np.int64) > limit:
        raise TooDense(int(counts.argmax()))
    return Sets(np.concatenate([[0], np.cumsum(counts, dtype=np.int64)]), roots[keep])


def visited(graph: Graph, value: Value, floor: int, row: int) -> list[Group]:
    """The groups that one element's set is built from."""
    roots = np.array([[slot.flat[row] for slot in value.slots]], np.int32)
    search = _Search(graph, roots, floor, shortcuts=False)
    search.run(floor)
    return [g for g in search.groups if search.seen[g.first : g.first + g.counts.size].any()]


class _Search:
    """The graph from `floor` on as flat arrays, with one more node for each row of `roots`.

    The children of node `floor + v` are `pool[start[v]:stop[v]]`.
    """

    def __init__(self, graph: Graph, roots: np.ndarray, floor: int, shortcuts: bool = True):
        self.groups, self.floor, self.rows = graph.since(floor), floor, len(roots)
        counts = [*(group.counts for group in self.groups), np.full(len(roots), roots.shape[1])]
        self.stop = np.cumsum(np.concatenate(counts))
        self.start = np.concatenate([[0], self.stop[:-1]])
        edges = int(self.stop[-1])
        self.steps = edges * min(len(roots), 64)
        self.pool = np.empty(2 * edges + 1024 * SMALL, np.int32)
        parts = [*(group.children for group in self.groups), roots.ravel()]
        np.concatenate(parts, out=self.pool[:edges])
        self.seen = np.zeros(graph.size, np.int32)
        if shortcuts:
            inner = self.start.size - len(roots)
            args = self.start, self.stop, self.pool, self.seen, floor, inner, edges
            kernel(_write_out_small_sets, self.steps)(*args)

    def run(self, limit: int) -> Sets:
        indptr, stack = np.zeros(self.rows + 1, np.int64), np.empty(self.start.size, np.int32)
        total = min(limit, 2 * self.pool.size)  # a guess; a second search has the right count
        for _ in range(2):
            found = np.empty(total, np.int32)
            self.seen[:] = 0
            args = self.start, self.stop, self.pool, self.seen, self.floor, stack, indptr, found
            total = kernel(_search, self.steps)(*args, limit)
            if total > limit:
                raise TooDense(int(np.diff(indptr).argmax()))
            if total <= found.size:
                break
        parts = np.ones(total, bool), found[:total].copy() if total < found.size else found, indptr
        if total <= np.iinfo(np.int32).max:  # or SciPy would widen the nodes to match
            parts = *parts[:2], indptr.astype(np.int32)
        matrix = scipy.sparse.csr_array(parts, (self.rows, self.floor))
        matrix.sort_indices()
        return Sets(indptr, matrix.indices)


def _write_out_small_sets(
    start: np.ndarray,
    stop: np.ndarray,
    pool: np.ndarray,
    seen: np.ndarray,
    floor: int,
    nodes: int,
    free: int,
) -> None:
    """Give each node with a small set that set as its children, for as long as `pool` has room."""
    done = np.zeros(nodes, np.bool_)
    for v in range(nodes):
        count, largest, size = 0, -1, 0
        for edge in range(start[v], stop[v]):
            child = pool[edge] - floor
            first, last = edge, edge + 1
            if child >= 0:
                if not done[child]:
                    count = SMALL + 1
                    break
                first, last = start[child], stop[child]
                if last - first > size:
                    largest, size = child, last - first
            for position in range(first, last):
                leaf = pool[position]
                if leaf != 0 and seen[leaf] != v + 1:
                    seen[leaf] = v + 1
                    pool[free + count] = leaf
                    count += 1
            if count > SMALL:
                break
        if largest >= 0 and count == size:  # the same set as that child's
            start[v], stop[v], done[v] = start[largest], stop[largest], True
        elif count <= SMALL and free + count + 2 * SMALL < len(pool):
            start[v], stop[v], done[v] = free, free + count, True
            free += count


def _search(
    start: np.ndarray,
    stop: np.ndarray,
    pool: np.ndarray,
    seen: np.ndarray,
    floor: int,
    stack: np.ndarray,
    indptr: np.ndarray,
    found: np.ndarray,
    limit: int,
) -> int:
    """A depth-first search from each row. It counts on when `found` is full, up to `limit`."""
    rows, total = len(indptr) - 1, 0
    for row in range(rows):
        mark = seen[0] = row + 1
        stack[0], depth = len(start) - rows + row, 1
        while depth:
            depth -= 1
            v = stack[depth]
            for edge in range(start[v], stop[v]):
                child = pool[edge]
                if seen[child] == mark:
                    continue
                seen[child] = mark
                if child >= floor:
                    stack[depth] = child - floor
                    depth += 1
                else:
                    if total < len(found):
                        found[total] = child
                    total += 1
        indptr[row + 1] = total
        if total > limit:
            break
    return total
