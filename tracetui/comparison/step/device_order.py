"""Pairs the records of a backward pass that ran on several devices, and so in no fixed order.

Autograd gives each device a thread, and the threads' records interleave anew in every run.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from tracetui.trace.records import Phase, Role

from .events import Event


def has_several_threads(events: Iterable[Event]) -> bool:
    return len({_device(e) for e in events if e.record.phase is Phase.BACKWARD} - {None}) > 1


def _device(event: Event) -> str | None:
    """Not that of a single number, which a GPU's op may take from the CPU."""
    slots = (value.slot for value in event.values)
    return next((s.device for s in slots if s.role is not Role.VALUE and s.shape), None)


def match_in_any_order(
    a: Sequence[Event], b: Sequence[Event], keys: Iterable[Callable[[Event], Hashable]]
) -> Iterator[tuple[int | None, int | None]]:
    """By the strictest key first, and equal keys in turn. The pairs come in A's order."""
    partners: dict[int, int] = {}  # by the place in A
    for key in keys:
        taken = set(partners.values())
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for y in (y for y in range(len(b)) if y not in taken):
            waiting[key(b[y])].append(y)
        for x in range(len(a)) if waiting else ():
            if x not in partners and (found := waiting.get(key(a[x]))):
                partners[x] = found.popleft()

    # What B alone has comes after all that it followed there, as it may have read any of it.
    places = {y: x for x, y in partners.items()}
    extra: dict[int, list[tuple[None, int]]] = defaultdict(list)
    latest = -1
    for y in range(len(b)):
        latest = max(latest, places.get(y, -1))
        if y not in places:
            extra[latest].append((None, y))
    yield from extra[-1]
    for x in range(len(a)):
        yield x, partners.get(x)
        yield from extra.get(x, ())
