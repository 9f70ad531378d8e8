"""The lines that can make two runs' data differ: generator objects and directory listings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tracetui.comparison.step.align import Pair
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Setting
from tracetui.trace.records import Kind
from tracetui.trace.sources import (
    DRAWN_IN_SETUP,
    FROM_THE_START,
    LOADER_RECORD,
    TORCH_GENERATOR,
    GeneratorSite,
    ListingSite,
    LoaderSlot,
    Site,
    sites_in,
)

from .facts import Facts, History, fact
from .hazards import values_of
from .result import Evidence

UNSEEDED, LISTING = "unseeded-generator", "listing"
# A generator that was drawn on for this many steps to no effect is a poor suspect.
STEPS_WITHOUT_EFFECT = 8
LEAST_SHARED_NAMES = 2


@dataclass(frozen=True)
class Suspect:
    """A call that can be changed from outside the script: given a seed, or sorted."""

    kind: str
    function: str
    source: str
    in_worker: bool = False
    caller: str | None = None  # the script's own line, if `source` is a library's


def _suspect(kind: str, site: Site) -> Suspect:
    return Suspect(kind, site.function, site.source, site.in_worker, site.caller)


def suspects(a: RankTrace, b: RankTrace) -> tuple[Suspect, ...]:
    """Listings whose order differs, then generators with no seed, the script's own first."""
    listings = (_suspect(LISTING, site) for site in _reordered(a, b))
    sites = [site for trace in (a, b) for site in _generators(trace) if site.is_unseeded]
    sites.sort(key=lambda site: (site.is_idle, site.caller is not None))
    return tuple(dict.fromkeys([*listings, *(_suspect(UNSEEDED, site) for site in sites)]))


def _generators(trace: RankTrace, *, with_torch: bool = False) -> list[GeneratorSite]:
    """The draws from a `torch.Generator` are ops, so it explains no value that Python made."""
    sites = (site for site in sites_in(trace.fingerprint) if isinstance(site, GeneratorSite))
    return [site for site in sites if with_torch or site.function != TORCH_GENERATOR]


def advanced_before(trace: RankTrace, step: int) -> list[GeneratorSite]:
    """The generators that training drew on before this step, and that a checkpoint must hold."""
    return [
        site
        for site in _generators(trace, with_torch=True)
        if site.drawn_in is not None and site.drawn_in < step
        # A line with no one seed has seeded again, as for each epoch.
        if site.function != TORCH_GENERATOR or site.seed is not None
    ]


def _reordered(a: RankTrace, b: RankTrace) -> Iterator[ListingSite]:
    ours, theirs = (
        [s for s in sites_in(trace.fingerprint) if isinstance(s, ListingSite) and not s.is_sorted]
        for trace in (a, b)
    )
    for site in sorted(ours, key=lambda site: site.caller is not None):
        # An edit may have moved the line.
        others = [each for each in theirs if each.source == site.source] or theirs
        if any(_has_other_order(site, other) for other in others):
            yield site


def _has_other_order(a: ListingSite, b: ListingSite) -> bool:
    theirs = dict(b.listings)
    for names, order in a.listings:
        if names in theirs:
            if order[:1] != theirs[names][:1]:
                return True
            continue
        # One directory may hold more files, such as a log.
        for other in (each for key, each in b.listings if key not in dict(a.listings)):
            shared = set(order[1:]) & set(other[1:])
            is_same = len(shared) >= max(LEAST_SHARED_NAMES, len(order) // 2)
            if is_same and [x for x in order if x in shared] != [x for x in other if x in shared]:
                return True
    return False


def are_all_seen(facts: Facts) -> bool:
    """A `with` block misses those made before it, and an old trace has none."""
    return all(side.trace.fingerprint.get(FROM_THE_START) for side in facts.sides)


def has_hash_seed(facts: Facts) -> bool:
    seeds = (side.trace.fingerprint.get("env.PYTHONHASHSEED") for side in facts.sides)
    return all(str(seed).isdecimal() for seed in seeds)


def was_drawn_in_setup(side: History, name: str) -> bool:
    return name in str(side.trace.fingerprint.get(DRAWN_IN_SETUP)).split()


def has_workers(facts: Facts) -> bool:
    entries = (entry for side in facts.sides for entry in side.trace.fingerprint.items())
    return any(
        key.startswith("loader") and key.endswith(".num_workers") and n for key, n in entries
    )


def has_loader(facts: Facts) -> bool:
    keys = (key for side in facts.sides for key in side.trace.fingerprint)
    batches = (pair for pair in facts.diff.pairs if pair.record.kind is Kind.BATCH)
    return any(key.startswith("loader") for key in keys) or any(batches)


@fact
def live_generators(
    facts: Facts, *, with_torch: bool = False
) -> list[tuple[History, GeneratorSite]]:
    """Those that were made, and may have been drawn on, by the time of the origin."""
    # Workers draw on copies, which the training process does not see.
    are_copied = has_workers(facts)

    def is_live(side: History, site: GeneratorSite) -> bool:
        is_later = site.drawn_in is not None and site.drawn_in + side.offset > facts.step
        is_unused = site.is_idle or (is_later and not site.drawn_in_setup)
        return site.step + side.offset <= facts.step and (are_copied or not is_unused)

    found = [
        (side, site)
        for side in facts.sides
        for site in _generators(side.trace, with_torch=with_torch)
    ]
    return sorted((each for each in found if is_live(*each)), key=lambda e: e[1].caller is not None)


def unseeded(facts: Facts, *, only_recent: bool = False, in_setup: bool = False) -> Evidence | None:
    def fits(side: History, site: GeneratorSite) -> bool:
        since = facts.step if site.drawn_in is None else site.drawn_in + side.offset
        if in_setup:
            is_unknown = site.state is None and site.step + side.offset < side.first
            return site.drawn_in_setup or is_unknown
        return not only_recent or site.drawn_in_setup or facts.step - since <= STEPS_WITHOUT_EFFECT

    sites = (s for side, s in live_generators(facts) if s.is_unseeded and fits(side, s))
    found = tuple(dict.fromkeys(_suspect(UNSEEDED, site) for site in sites))
    return Evidence("unseeded-generator", suspects=found) if found else None


def seeded_otherwise(facts: Facts) -> Evidence | None:
    ours, theirs = (
        {s.source: s for each, s in live_generators(facts) if each is side and not s.in_worker}
        for side in facts.sides
    )
    for source, a in ours.items():
        if (b := theirs.get(source)) and None not in (a.seed, b.seed) and a.seed != b.seed:
            suspect = _suspect("seeded-generator", a)
            return Evidence("generator-object-seeds-differ", suspect=suspect, a=a.seed, b=b.seed)
    return None


def not_restored(facts: Facts) -> Evidence | None:
    """The original drew on it before the checkpoint, and both runs begin with the same state."""
    if not facts.is_resumed:
        return None
    before = advanced_before(facts.original.trace, facts.restored.first - facts.original.offset)
    advanced = {site.state for site in before}
    for side, site in live_generators(facts, with_torch=True):
        if side is facts.restored and site.state is not None and site.state in advanced:
            return Evidence(
                "generator-object-not-restored",
                suspect=_suspect("seeded-generator", site),
                is_python=site.function.startswith("random."),
                is_torch=site.function == TORCH_GENERATOR,
            )
    return None


@fact
def reordered(facts: Facts) -> Evidence | None:
    sites = _reordered(*(side.trace for side in facts.sides))
    found = tuple(_suspect(LISTING, site) for site in sites if site.step <= facts.step)
    return Evidence("listing-order-differs", suspects=found) if found else None


class Fetches(NamedTuple):
    """What the loader was asked for, for one batch of A and of B. Empty where it is not known."""

    a: dict[str, Setting]
    b: dict[str, Setting]

    def both(self, name: str) -> tuple[Setting, Setting] | None:
        return (self.a[name], self.b[name]) if name in self.a and name in self.b else None

    def agree_in(self, name: str) -> bool:
        return (both := self.both(name)) is not None and both[0] == both[1]

    def differ_in(self, name: str) -> bool:
        return (both := self.both(name)) is not None and both[0] != both[1]

    @property
    def has_same_samples(self) -> bool:
        return self.agree_in(LoaderSlot.SAMPLES)

    @property
    def has_other_samples(self) -> bool:
        return self.differ_in(LoaderSlot.SAMPLES)


def fetches_of(facts: Facts, batch: Pair | None) -> Fetches:
    found = Fetches({}, {})
    if batch is None or batch.record.kind is not Kind.BATCH:
        return found
    for values, events, own in zip(found, facts.diff.sides, (batch.a, batch.b), strict=True):
        for event in events[events.index(own) + 1 :][:1] if own in events else ():
            if (event.record.kind, event.record.name) == (Kind.CONTEXT, LOADER_RECORD):
                values |= values_of(event.record, [value.digest for value in event.values])
    return found
