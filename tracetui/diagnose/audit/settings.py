"""The audit's findings about one rank's settings and generators."""

from collections.abc import Iterator
from itertools import pairwise

from tracetui.job import conditions
from tracetui.job.guarantees import Check, Standing, check
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import CaveatKind, Guarantee
from tracetui.trace.vocabulary import SlotName

from . import findings
from .findings import AuditFinding, Mitigation, Severity
from .survey import Survey

_MODE_KEYS = ("torch.deterministic_algorithms", "torch.deterministic_warn_only")
_GENERATORS = SlotName.TORCH_RNG, SlotName.PYTHON_RNG, SlotName.NUMPY_RNG
_SEVERITIES = {
    Standing.BROKEN: Severity.RISK,
    Standing.ADVISED: Severity.ADVICE,
    Standing.UNKNOWN: Severity.UNKNOWN,
    Standing.MET: Severity.OK,
}


def findings_of(trace: RankTrace, found: Survey, guarantee: Guarantee) -> Iterator[AuditFinding]:
    yield from _requirements(trace, found, guarantee)
    if guarantee is not Guarantee.RESHARD:
        yield from _changes(found)
        yield from _generators(trace, found, guarantee)
        for caveat in trace.caveats:
            if caveat.kind is CaveatKind.UNSEEN:
                yield AuditFinding(Severity.UNKNOWN, findings.BlindSpot(caveat.text))


def has_every_op(trace: RankTrace, found: Survey) -> bool:
    return bool(found.with_ops) and not trace.header.only


def _requirements(trace: RankTrace, found: Survey, guarantee: Guarantee) -> Iterator[AuditFinding]:
    """Each at its worst: as the run began, or after a change in mid-run."""
    worst: dict[str, tuple[Check, int | None]] = {
        each.requirement.key: (each, None) for each in check(trace.fingerprint, guarantee)
    }
    order = list(Standing)
    for step, settings in found.settings[1:]:
        for each in check({**trace.fingerprint, **settings}, guarantee):
            key = each.requirement.key
            if key not in worst or order.index(each.standing) < order.index(worst[key][0].standing):
                worst[key] = each, step
    for key, (each, since) in worst.items():
        severity = _SEVERITIES[each.standing]
        mitigation = _mitigation(trace, found, key) if severity is Severity.RISK else None
        checked = findings.SettingChecked(each.requirement, each.value, since, mitigation)
        yield AuditFinding(Severity.ADVICE if mitigation else severity, checked, key)


def _mitigation(trace: RankTrace, found: Survey, key: str) -> Mitigation | None:
    if key not in _MODE_KEYS or found.races:
        return None
    on_gpu = conditions.uses_gpu(trace.fingerprint)
    has_blind_spots = any(each.kind is CaveatKind.UNSEEN for each in trace.caveats)
    if has_every_op(trace, found) and not (on_gpu and has_blind_spots):
        return Mitigation.NO_RACING_OP
    values = {settings.get(key) for _, settings in found.settings}
    was_switched = len(values) > 1 or f"changed.{key}" in trace.fingerprint
    return None if on_gpu or was_switched else Mitigation.CPU_ONLY


def _changes(found: Survey) -> Iterator[AuditFinding]:
    """The first change of each setting."""
    changed: set[str] = set()
    for (_, before), (step, after) in pairwise(found.settings):
        for key, value in after.items():
            if before.get(key, value) != value and key not in changed:
                changed.add(key)
                change = findings.SettingChanged(before[key], value, step)
                yield AuditFinding(Severity.ADVICE, change, key)


def _generators(trace: RankTrace, found: Survey, guarantee: Guarantee) -> Iterator[AuditFinding]:
    used = tuple(name for name in _GENERATORS if name in found.drawn_on)
    for name in used:
        seed = trace.fingerprint.get(f"seed.{name}")
        if seed == "unseeded":
            severity = Severity.ADVICE if guarantee is Guarantee.RESUME else Severity.RISK
            yield AuditFinding(severity, findings.GeneratorUnseeded(is_certain=True), name)
        elif seed is None and name != SlotName.TORCH_RNG:
            yield AuditFinding(Severity.UNKNOWN, findings.GeneratorUnseeded(is_certain=False), name)
    if used and guarantee is Guarantee.RESUME:
        yield AuditFinding(Severity.ADVICE, findings.GeneratorsToSave(used))
