"""The coverage of one trace alone, and the problems that a gap in any coverage gives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tracetui.trace.records import Kind, Record

from ..result import Omission, OmissionReason, Remark, RemarkCode, TensorCoverage
from ..step.events import Value
from .weights import Name, Reading, Weight, count_elements, is_weight, name_of, reading_of, spelled

_BLOCKING_CODES = {
    OmissionReason.UNREAD: RemarkCode.WEIGHTS_UNREAD,
    OmissionReason.UNPAIRED: RemarkCode.WEIGHTS_UNPAIRED,
    OmissionReason.NO_OUTPUT: RemarkCode.OUTPUTS_NOT_COMPARED,
}
_CODES_OF_OLDER_SIDE = _BLOCKING_CODES | {
    OmissionReason.UNREAD: RemarkCode.WEIGHTS_NOT_RECORDED,
    OmissionReason.NO_OUTPUT: RemarkCode.OUTPUTS_NOT_RECORDED,
}


def coverage_of_copies(copies: list[dict[int, Value]], records: Sequence[Record]) -> TensorCoverage:
    """Of one trace alone: the tensors that several ranks hold, and one rank's last records."""
    weights: dict[Name, Weight] = defaultdict(Weight)
    for value in (next(iter(each.values())) for each in copies):
        if is_weight(value.event.record):
            count_elements(weights[name_of(value.event.record)], [value])
    trained = {name_of(record) for record in records if record.kind is Kind.GRADIENT}
    omitted: dict[bool, list[str]] = defaultdict(list)
    for record in filter(is_weight, records):
        if name_of(record) not in weights:
            is_lost = reading_of(record.outputs) is Reading.UNREAD
            omitted[is_lost].append(spelled(name_of(record), False))
    reasons = {True: OmissionReason.UNREAD, False: OmissionReason.NO_COPY}
    return TensorCoverage(
        weights=len(weights),
        elements=sum(weight.elements for weight in weights.values()),
        trained_weights=len(trained & weights.keys()),
        trains=bool(trained),
        has_result=bool(copies),
        not_compared=tuple(Omission(reasons[k], "A", k, tuple(v)) for k, v in omitted.items()),
    )


def coverage_problems(coverage: TensorCoverage, older: str | None = None) -> Iterator[Remark]:
    """What `identical` needs and the comparison lacks. `older` is the first release's side."""
    needed = [each for each in coverage.not_compared if each.is_needed]
    for each in needed:
        codes = _CODES_OF_OLDER_SIDE if older and each.side == older else _BLOCKING_CODES
        yield Remark(codes[each.reason], each.side, names=each.names)
    if not (needed or coverage.has_result):
        trains = coverage.trains
        yield Remark(RemarkCode.NO_TRAINED_WEIGHTS if trains else RemarkCode.NOTHING_COMPARED)
