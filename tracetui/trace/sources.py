"""Where a run's data may come from, as a trace holds it. All of it is evidence alone.

Generator objects and directory listings are fingerprint entries, one for each line of the script.
"""

import json
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Final

from .metadata import Fingerprint, Setting

PREFIX: Final = "source."
# Whether they were watched from Python's start, and not only inside a `with` block.
FROM_THE_START: Final = "source.from_the_start"
# The global generators that were drawn on before the first step.
DRAWN_IN_SETUP: Final = "source.drawn_in_setup"
LOADER_RECORD: Final = "loader"  # CONTEXT
TORCH_GENERATOR: Final = "torch.Generator"  # the function of a site that calls its `manual_seed`
_GENERATOR, _LISTING = "source.generator.", "source.listing."


class LoaderSlot:
    """The slots of the `loader` record, which follows a batch's."""

    SAMPLES: Final = "samples"  # a hash of the sampler's indices
    FIRST_SAMPLE: Final = "first sample"
    EARLIER_BATCHES: Final = "earlier batches"  # that this epoch's iterator has given
    WORKERS: Final = "workers"
    WORKER_SEED: Final = "worker seed"
    # Of persistent workers alone.
    EARLIER_EPOCHS: Final = "earlier epochs"
    STALE: Final = "stale attribute"  # of the dataset: it has changed since the workers started


@dataclass(frozen=True)
class Site:
    function: str
    source: str
    caller: str | None = None  # the script's own line, if `source` is a library's
    _: KW_ONLY
    in_worker: bool = False
    step: int = 0  # in which it first ran; before the first step, one less than that


@dataclass(frozen=True, kw_only=True)
class GeneratorSite(Site):
    is_unseeded: bool = False
    seed: int | None = None  # if the line ran once, and with a whole number
    state: int | None = None  # a hash of it as the first step began
    drawn_in_setup: bool = False  # or its state was set
    drawn_in: int | None = None  # the first step in which its state was seen to change
    is_idle: bool = False  # its state is known never to have changed, in the training process


@dataclass(frozen=True, kw_only=True)
class ListingSite(Site):
    is_sorted: bool = False  # the line, or the next one, sorts
    # A hash of the names; and one of their order, followed by some names' hashes in that order.
    listings: tuple[tuple[int, tuple[int, ...]], ...] = ()


def entry(site: GeneratorSite | ListingSite) -> tuple[str, str]:
    prefix = _GENERATOR if isinstance(site, GeneratorSite) else _LISTING
    return prefix + site.source, json.dumps(asdict(site), separators=(",", ":"))


def site_in(key: str, value: Setting) -> GeneratorSite | ListingSite | None:
    """None for another entry, and for one that is not as `entry` writes it."""
    if not key.startswith((_GENERATOR, _LISTING)):
        return None
    try:
        held = json.loads(str(value))
        caller = held["caller"] and str(held["caller"])
        names = str(held["function"]), str(held["source"]), caller or None
        in_worker, step = bool(held["in_worker"]), int(held["step"])
        if key.startswith(_LISTING):
            listings = tuple((int(k), tuple(map(int, order))) for k, order in held["listings"])
            is_sorted = bool(held["is_sorted"])
            return ListingSite(
                *names, in_worker=in_worker, step=step, is_sorted=is_sorted, listings=listings
            )
        numbers = (held[name] for name in ("seed", "state", "drawn_in"))
        seed, state, drawn_in = (None if each is None else int(each) for each in numbers)
        return GeneratorSite(
            *names,
            in_worker=in_worker,
            step=step,
            is_unseeded=bool(held["is_unseeded"]),
            seed=seed,
            state=state,
            drawn_in_setup=bool(held["drawn_in_setup"]),
            drawn_in=drawn_in,
            is_idle=bool(held["is_idle"]),
        )
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None


def sites_in(fingerprint: Fingerprint) -> list[GeneratorSite | ListingSite]:
    return [site for key, value in fingerprint.items() if (site := site_in(key, value))]
