"""The checklist's lines about one rank's settings and generators."""

from collections.abc import Iterator
from itertools import pairwise

from tracetui.job import conditions
from tracetui.job.guarantees import Check, Standing, check
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import CaveatKind, Guarantee, Setting

from .checklist import Item, Mark
from .survey import Survey

_MODE_KEYS = ("torch.deterministic_algorithms", "torch.deterministic_warn_only")
_MARKS = {
    Standing.BROKEN: Mark.RISK,
    Standing.ADVISED: Mark.ADVICE,
    Standing.UNKNOWN: Mark.UNKNOWN,
    Standing.MET: Mark.OK,
}
_GENERATORS = {
    "torch": ("torch's generator", "torch.manual_seed(0)"),
    "python": ("Python's random", "random.seed(0)"),
    "numpy": ("numpy.random", "np.random.seed(0)"),
}
_SAVE_GENERATORS = """\
checkpoint["rng"] = recorder.rng_state()  # when saving
recorder.set_rng_state(checkpoint["rng"])  # on resume"""


def _spelled(value: Setting) -> str:
    return "unset" if value is None else str(value)


def requirements(trace: RankTrace, found: Survey, guarantee: Guarantee) -> Iterator[Item]:
    """Each at its worst: as the run began, or after a change in mid-run."""
    worst: dict[str, tuple[Check, str]] = {
        each.requirement.key: (each, "") for each in check(trace.fingerprint, guarantee)
    }
    order = list(Standing)
    for step, settings in found.settings[1:]:
        for each in check({**trace.fingerprint, **settings}, guarantee):
            key = each.requirement.key
            if key not in worst or order.index(each.standing) < order.index(worst[key][0].standing):
                worst[key] = each, f" from step {step}"
    for each, since in worst.values():
        yield _item(trace, found, each, since)


def _item(trace: RankTrace, found: Survey, checked: Check, since: str) -> Item:
    needs, mark = checked.requirement, _MARKS[checked.standing]
    state = f"is {_spelled(checked.value)}{since}"
    if mark is Mark.OK:
        return Item(mark, needs.key, f"{state}.")
    if mark is Mark.UNKNOWN:
        return Item(mark, needs.key, f"is not in the trace, and should be {needs.wanted}.")
    text = f"{state}, and should be {needs.wanted}. {needs.why}"
    if needs.key in _MODE_KEYS and mark is Mark.RISK and not found.races:
        on_gpu = conditions.uses_gpu(trace.fingerprint)
        has_blind_spots = any(each.kind is CaveatKind.UNSEEN for each in trace.caveats)
        if sees_every_op(trace, found) and not (on_gpu and has_blind_spots):
            mark, text = Mark.ADVICE, f"{state}, but no op that is known to race was recorded."
        elif not (on_gpu or _was_switched(trace, found, needs.key)):
            mark, text = Mark.ADVICE, f"{state}. On the CPU that matters to a few indexing ops."
    return Item(mark, needs.key, text, snippet=needs.fix)


def _was_switched(trace: RankTrace, found: Survey, key: str) -> bool:
    values = {settings.get(key) for _, settings in found.settings}
    return len(values) > 1 or f"changed.{key}" in trace.fingerprint


def sees_every_op(trace: RankTrace, found: Survey) -> bool:
    return bool(found.with_ops) and not trace.header.only


def changes(found: Survey) -> Iterator[Item]:
    said: set[str] = set()
    for (_, before), (step, after) in pairwise(found.settings):
        for key, value in after.items():
            if before.get(key, value) != value and key not in said:
                said.add(key)
                text = f"changed from {_spelled(before[key])} to {_spelled(value)} at step {step}."
                fix = "Every run must change it at that step, and a resumed run must set it again."
                yield Item(Mark.ADVICE, key, text, fix)


def generators(trace: RankTrace, found: Survey, guarantee: Guarantee) -> Iterator[Item]:
    moved = [name for name in _GENERATORS if name in found.drawn_on]
    for name in moved:
        words, seeding = _GENERATORS[name]
        seed = trace.fingerprint.get(f"seed.{name}")
        if seed == "unseeded":
            mark = Mark.ADVICE if guarantee is Guarantee.RESUME else Mark.RISK
            yield Item(mark, words, "is drawn on in training, and was never seeded.", "", seeding)
        elif seed is None and name != "torch":
            text = "is drawn on in training, and the trace does not say whether it was seeded."
            yield Item(Mark.UNKNOWN, words, text, "", seeding)
    if moved and guarantee is Guarantee.RESUME:
        names = ", ".join(_GENERATORS[name][0] for name in moved)
        text = f"must hold every generator that training draws on: {names}."
        yield Item(Mark.ADVICE, "The checkpoint", text, "", _SAVE_GENERATORS)
