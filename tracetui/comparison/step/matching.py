"""What two sequences of numbers have in common, in about linear time however they repeat."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

Block = tuple[int, int, int]  # where it starts in A, where in B, and its length
Anchor = tuple[int, int]

# difflib finds the longest runs first, which pairs best, but it is cubic where items repeat.
MOST_CELLS_FOR_DIFFLIB = 2_500
MOST_DEPTH = 16


def common_blocks(a: list[int], b: list[int]) -> list[Block]:
    """Runs that are equal in both, in order. The last one ends where both do, and may be empty."""
    blocks: list[Block] = []
    for x, y, size in _blocks(a, b, 0, 0, MOST_DEPTH):
        start_a, start_b, length = blocks[-1] if blocks else (-1, -1, 0)
        if (start_a + length, start_b + length) == (x, y):
            blocks[-1] = start_a, start_b, length + size
        elif size:
            blocks.append((x, y, size))
    return [*blocks, (len(a), len(b), 0)]


def _blocks(a: list[int], b: list[int], at_a: int, at_b: int, depth: int) -> Iterator[Block]:
    shortest = min(len(a), len(b))
    head = next((at for at in range(shortest) if a[at] != b[at]), shortest)
    tail = next((at for at in range(shortest - head) if a[~at] != b[~at]), shortest - head)
    yield at_a, at_b, head
    if head + tail < shortest:
        middle = a[head : len(a) - tail], b[head : len(b) - tail]
        yield from _inner_blocks(*middle, at_a + head, at_b + head, depth)
    yield at_a + len(a) - tail, at_b + len(b) - tail, tail


def _inner_blocks(a: list[int], b: list[int], at_a: int, at_b: int, depth: int) -> Iterator[Block]:
    if len(a) * len(b) <= MOST_CELLS_FOR_DIFFLIB:
        if not set(a).isdisjoint(b):
            found = SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks()
            yield from ((at_a + x, at_b + y, size) for x, y, size in found)
        return
    done_a = done_b = 0
    anchors = _anchors(a, b) if depth else _in_turn(a, b, set(a))
    for x, y in [*anchors, (len(a), len(b))] if anchors else ():
        if depth and x > done_a and y > done_b:
            yield from _blocks(a[done_a:x], b[done_b:y], at_a + done_a, at_b + done_b, depth - 1)
        yield at_a + x, at_b + y, int(x < len(a))
        done_a, done_b = x + 1, y + 1


def _anchors(a: list[int], b: list[int]) -> list[Anchor]:
    """Places to cut both at: the rarest items, and of those first the ones as frequent in both."""
    in_a, in_b = Counter(a), Counter(b)
    rarity = {
        item: (count != in_b[item], max(count, in_b[item]))
        for item, count in in_a.items()
        if item in in_b
    }
    if not rarity:
        return []
    least = min(rarity.values())
    rare = _in_turn(a, b, {item for item, each in rarity.items() if each == least})
    # A rare item that has moved must not keep the long runs on either side of it apart.
    room = _room(rare, len(a), len(b))
    if room >= sum(min(in_a[item], in_b[item]) for item in rarity):
        return rare
    every = _in_turn(a, b, set(rarity))
    return every if len(every) > room else rare


def _room(anchors: Sequence[Anchor], length_a: int, length_b: int) -> int:
    """The most items that can match if these do."""
    edges = zip([(-1, -1), *anchors], [*anchors, (length_a, length_b)], strict=True)
    return sum(min(x - before_x, y - before_y) for (before_x, before_y), (x, y) in edges) - 1


def _in_turn(a: list[int], b: list[int], items: set[int]) -> list[Anchor]:
    """Pair each item's nth place in A with its nth in B, and keep the most that are in order."""
    places: dict[int, list[int]] = defaultdict(list)
    for y in reversed(range(len(b))):
        if b[y] in items:
            places[b[y]].append(y)
    pairs = [(x, left.pop()) for x, item in enumerate(a) if (left := places.get(item))]
    ends: list[int] = []  # by its length, the least place in B at which a chain ends
    lengths = []
    for _, y in pairs:
        length = bisect_left(ends, y)
        ends[length : length + 1] = [y]
        lengths.append(length)
    chain: list[Anchor] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(ends) - len(chain) - 1:
            chain.append(pair)
    return chain[::-1]
