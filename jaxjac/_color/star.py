"""Color a symmetric pattern, where each entry may be read in its own row or in its mirror's."""

from collections.abc import Iterator

import numpy as np

from .._pattern import Pattern, full_band
from . import loops
from .bounds import lower_bound
from .coloring import alone, compact, count, stack
from .columns import color_columns
from .search import Search, until
from .split import only, splits


def color_symmetric(pattern: Pattern, effort: str) -> np.ndarray:
    """The color of each column, numbered from 0 without gaps, or -1 if it needs no pass."""
    widest, best = lower_bound(pattern, "fwd"), _hubs_apart(pattern, effort)
    if best is None or widest <= count(best):
        plain = color_columns(pattern, effort)
        best = plain if best is None else min(plain, best, key=count)

    # Greedy star colorings seldom get below the mean row, so don't compile them to find that out.
    search, bound = Search(pattern, effort), lower_bound(pattern, "symmetric")
    tight = 4 * count(best) * pattern.shape[0] <= 5 * pattern.nnz
    if count(best) <= bound or (tight and not search.thorough):
        return best
    stars = (_without_idle(pattern, colors) for colors in _star_colorings(search, count(best)))
    return min([best, *until(bound, stars)], key=count)


def _hubs_apart(pattern: Pattern, effort: str) -> np.ndarray | None:
    """Give the fullest columns passes of their own, which yield the fullest rows as well."""
    lengths = np.diff(pattern.indptr)
    options = (
        (heights.max() + (lengths - heights)[~hubs].max(), hubs)
        for hubs, heights in splits(pattern)
    )
    estimate, hubs = min(options, key=lambda option: option[0], default=(0, None))
    if hubs is None or 2 * estimate > lengths.max():
        return None
    rest = color_symmetric(only(pattern, rows=~hubs, columns=~hubs), effort)
    return stack(rest, color_columns(only(pattern, columns=hubs), effort))


def _star_colorings(search: Search, palette: int) -> Iterator[np.ndarray]:
    """Ever better star colorings, starting from at most `palette` colors, while steps last."""
    pattern, n = search.pattern, search.pattern.shape[0]
    lengths, latest = np.diff(pattern.indptr), None
    identity = full_band((n, n), range(1))  # makes the neighbors of a column its row's entries
    graph = identity.indptr, identity.columns, pattern.indptr, pattern.columns

    def orders() -> Iterator[np.ndarray]:
        yield search.sorted_by(-lengths)
        yield search.highest_first(graph, lengths, "smallest last")
        yield search.used
        yield search.highest_first(graph, lengths, "incidence")
        for turn in range(search.steps):
            if latest is not None and turn % 3:
                yield search.by_class(latest, turn)
            else:
                yield search.sorted_by(-lengths * search.random.uniform(1, 1.5, n))

    for turn, order in enumerate(orders()):
        for cautious in True, False:
            if not search.spend(search.pass_steps + n * palette, once=turn < 4):
                return
            colors, around = np.full(n, -1, np.int32), np.zeros(n * palette, np.uint8)
            barred = np.full(palette, -1, np.int32)
            if search.run(loops.star_fit, *graph[2:], order, colors, around, barred, cautious):
                if latest is None or count(colors) < palette:
                    yield colors
                latest, palette = colors, count(colors)


def _without_idle(pattern: Pattern, colors: np.ndarray) -> np.ndarray:
    """Drop the colors whose entries can all be read elsewhere, as where the diagonal is empty."""
    own, mirror = colors[pattern.columns], colors[pattern.rows]
    direct, mirrored = alone(pattern.rows, own), alone(pattern.columns, mirror)
    needed = np.zeros(count(colors) + 1, bool)  # the last is for -1
    needed[own[~mirrored | (own == mirror)]] = True
    needed[np.minimum(own, mirror)[direct & mirrored & ~needed[own] & ~needed[mirror]]] = True
    return compact(np.where(needed[colors], colors, -1))
