"""Say what an origin means: its place, as far as the level knows it, and what was seen there."""

from dataclasses import replace
from itertools import zip_longest

from tracetui.comparison.step.align import Pair
from tracetui.comparison.step.judgement import StepDiff
from tracetui.comparison.step.origin import Origin, OriginKind
from tracetui.trace.records import Kind

from ..summary import Finding, Row
from ..value_rows import row, rows
from ..words import launch_words
from .accounts import account_of, owner, tensor_name


def finding(diff: StepDiff, origin: Origin, rank: int | None, *, healed: bool) -> Finding:
    record = origin.pair.record
    account = account_of(diff, origin)
    is_collectives_doing = (
        record.kind is Kind.COLLECTIVE and origin.birth is not OriginKind.OBSERVED
    )
    return Finding(
        step=diff.number,
        rank=rank,
        phase=account.phase,
        model=owner(diff, origin).model,
        module=account.module,
        tensor=tensor_name(origin),
        op=record.name if record.kind is Kind.OP or is_collectives_doing else None,
        kernels=tuple(kernel.name for kernel in record.kernels),
        source=record.source,
        inputs_match=account.inputs_match,
        healed=healed,
        explanation=f"{kernel_change(origin.pair)} {account.explanation}".lstrip(),
        rows=origin_rows(diff, origin),
    )


def kernel_change(pair: Pair) -> str:
    if not pair.ran_other_kernels or pair.a is None or pair.b is None:
        return ""
    both = zip_longest(pair.a.record.kernels, pair.b.record.kernels)
    first = next((a, b) for a, b in both if a is None or b is None or a[:3] != b[:3])
    # Template names run to hundreds of characters; the tree has them whole.
    short = [
        k and k._replace(name=k.name[:57] + "..." if len(k.name) > 60 else k.name) for k in first
    ]
    ours, theirs = (launch_words(kernel) if kernel else "nothing more" for kernel in short)
    return f"The runs launched different kernels: A {ours}, and B {theirs}."


def origin_rows(diff: StepDiff, origin: Origin) -> tuple[Row, ...]:
    found = rows(origin.pair)
    entry = diff.entry_of(origin.pair) if origin.pair.record.kind is Kind.OUTPUT else None
    if entry is not None:
        found = (*rows(entry), *found)
    if origin.pair.record.kind is Kind.UPDATE:
        found = (*(row(values) for values in diff.hyperparameter_changes()), *found)
    if origin.reader is not None:
        found = (
            *found,
            replace(
                row(
                    origin.reader, f"{origin.value.slot.name if origin.value else 'it'}, next read"
                ),
                is_output=True,
            ),
        )
    return found
