"""The inner loops of the searches, in numba's subset of Python.

They only index flat arrays that the caller allocates, which keeps compiling quick and lets them
run on memoryviews when interpreted. Column j has the rows `rows[by_column[j] : by_column[j + 1]]`
and row i the columns `columns[by_row[i] : by_row[i + 1]]`. Two columns are neighbors when they
share a row. The graph of neighbors is never formed.
"""

from typing import Any

Array = Any  # a one-dimensional NumPy array, or a memoryview of one

_BITS = 63
_FULL = 2**_BITS - 1
_PATIENCE = 32


def first_fit(
    by_column: Array,
    rows: Array,
    by_row: Array,
    order: Array,
    colors: Array,
    words: Array,
    masks: Array,
    filled: Array,
) -> None:
    """Give each column in turn the lowest color that none of its rows has yet.

    Neighbors aren't visited, so a dense row costs no more than its length. Instead each row keeps
    its colors as bit masks, in a hash table that lies in the row's own stretch of `words` (keys)
    and `masks` (values). The first `filled[i]` masks of row i have no bit left. After
    `_PATIENCE` more masks with no free color the search takes ever longer leaps, so that dense rows
    that overlap don't make it quadratic; only then may it miss the lowest color.
    """
    top = 0
    for j in order:
        start = 0
        for p in range(by_column[j], by_column[j + 1]):
            start = max(start, filled[rows[p]])
        word = start
        while True:
            taken = 0
            for p in range(by_column[j], by_column[j + 1]):
                taken |= masks[_slot(words, by_row[rows[p]], by_row[rows[p] + 1], word)]
            if taken != _FULL:
                break
            leap = word - start if word - start >= _PATIENCE else 1
            word = max(word + 1, min(word + leap, top))
        bit, top = 0, max(top, word)
        while taken >> bit & 1:
            bit += 1
        colors[j] = word * _BITS + bit
        for p in range(by_column[j], by_column[j + 1]):
            i = rows[p]
            slot = _slot(words, by_row[i], by_row[i + 1], word)
            words[slot] = word
            masks[slot] |= 1 << bit
            while masks[slot] == _FULL and words[slot] == filled[i]:
                filled[i] += 1
                slot = _slot(words, by_row[i], by_row[i + 1], filled[i])


def _slot(words: Array, start: int, stop: int, word: int) -> int:
    # The probe ends: a row has a slot per column, and is only asked about while one is free.
    slot = start + word if word < stop - start else start + word % (stop - start)
    while words[slot] != word and words[slot] >= 0:
        slot = slot + 1 if slot + 1 < stop else start
    return slot


def highest_first(
    by_column: Array,
    rows: Array,
    by_row: Array,
    columns: Array,
    order: Array,
    scores: Array,
    after: Array,
    before: Array,
    seen: Array,
    palette: int,
) -> int:
    """Reorder `order`: always take a column of the highest score, then raise its neighbors'.

    With a `palette`, columns are colored as they are taken, and only a color that is new to a
    neighbor raises its score; `seen[j * palette + color]` marks the others. Returns how many
    columns were taken, which is all unless the palette ran out.

    The columns of score s wait in a ring of `after` and `before` links through node n + s.
    """
    n, top = len(scores), 0
    for j in order:
        _append(after, before, n + scores[j], j)
        top = max(top, scores[j])
    for position in range(len(order)):
        while after[n + top] == n + top:
            top -= 1
        j = after[n + top]
        before[after[j]], after[before[j]] = before[j], after[j]
        order[position], scores[j] = j, -1
        color = 0
        while color < palette and seen[j * palette + color]:
            color += 1
        if palette and color == palette:
            return position
        for p in range(by_column[j], by_column[j + 1]):
            for q in range(by_row[rows[p]], by_row[rows[p] + 1]):
                other = columns[q]
                if scores[other] < 0 or (palette and seen[other * palette + color]):
                    continue
                if palette:
                    seen[other * palette + color] = 1
                before[after[other]], after[before[other]] = before[other], after[other]
                scores[other] += 1
                _append(after, before, n + scores[other], other)
                top = max(top, scores[other])
    return len(order)


def _append(after: Array, before: Array, ring: int, j: int) -> None:
    after[j], before[j] = ring, before[ring]
    after[before[ring]] = j
    before[ring] = j


def squeeze_in(
    by_column: Array,
    rows: Array,
    by_row: Array,
    columns: Array,
    colors: Array,
    queue: Array,
    waiting: int,
    weights: Array,
    visits: Array,
    costs: Array,
    steps: int,
) -> int:
    """Color the first `waiting` columns of `queue` with `len(costs)` colors; return steps left.

    A column that finds no color free takes the one whose holders among its neighbors weigh least,
    and sends them to the queue. A column gains weight each time, so the hard ones come to stay.
    This is the conflict optimizer of Crombez, da Fonseca, Gerard and Gonzalez-Lorenzo, "Shadoks
    approach to minimum partition into plane subgraphs" (2022).
    """
    head, n, k = 0, len(queue), len(costs)
    while waiting and steps > 0:
        j = queue[head]
        head, waiting, steps = (head + 1) % n, waiting - 1, steps - k
        visit = steps
        for color in range(k):
            costs[color] = 0
        for p in range(by_column[j], by_column[j + 1]):
            steps -= 2 * (by_row[rows[p] + 1] - by_row[rows[p]])
            for q in range(by_row[rows[p]], by_row[rows[p] + 1]):
                other = columns[q]
                if colors[other] >= 0 and visits[other] != visit:
                    visits[other] = visit
                    costs[colors[other]] += weights[other]
        best = steps % k  # as good as random, to break ties
        for color in range(k - 1, -1, -1):
            if costs[color] < costs[best] or not costs[color]:
                best = color
        for p in range(by_column[j], by_column[j + 1]):
            for q in range(by_row[rows[p]], by_row[rows[p] + 1]):
                other = columns[q]
                if colors[other] == best:
                    colors[other] = -1
                    weights[other] += 1
                    queue[(head + waiting) % n] = other
                    waiting += 1
        colors[j] = best
    return steps


def star_fit(
    by_row: Array,
    columns: Array,
    order: Array,
    colors: Array,
    around: Array,
    barred: Array,
    cautious: bool,
) -> bool:
    """Give each vertex in turn the lowest color that leaves no path of four in two colors.

    These are the colorings of Gebremedhin, Tarafdar, Manne and Pothen, "New acyclic and star
    coloring algorithms with application to computing Hessians" (2007). If `cautious`, vertices
    also differ when they have a common neighbor with no color yet, as in Gebremedhin, Manne and
    Pothen, "What color is your Jacobian?" (2005). `around[v * k + color]` counts the neighbors of
    v in that color, up to 2. Returns whether `k = len(barred)` colors were enough.
    """
    k = len(barred)
    for v in order:
        for p in range(by_row[v], by_row[v + 1]):
            w = columns[p]
            middle = colors[w]
            if middle >= 0:
                barred[middle] = v
            elif w == v or not cautious:
                continue
            strict = middle < 0 or around[v * k + middle] > 1
            for q in range(by_row[w], by_row[w + 1]):
                x = columns[q]
                if colors[x] >= 0 and (strict or around[x * k + middle] > 1):
                    barred[colors[x]] = v
        color = 0
        while color < k and barred[color] == v:
            color += 1
        if color == k:
            return False
        colors[v] = color
        for p in range(by_row[v], by_row[v + 1]):
            if columns[p] != v and around[columns[p] * k + color] < 2:
                around[columns[p] * k + color] += 1
    return True
