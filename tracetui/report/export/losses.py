"""Both runs' losses where they first differ and at the end, as blocks of a document and as JSON."""

import math
from typing import Any

from ..lines import Tone
from ..views.losses import StepLoss
from .figures import ShownRank
from .model import Block, BulletList, Paragraph, Phrase, literal, paragraph


def loss_blocks(shown: ShownRank) -> list[Block]:
    lag, is_pair = shown.lag, len(shown.comparison.summary.runs) > 1
    lead = lag.sentence if lag and lag.examined else ""
    whose = "" if lead or shown.comparison.measured else shown.in_title
    lines = [_line(f"step {step}{whose}", loss, is_pair) for step, loss in _telling(shown).items()]
    return [paragraph(lead), BulletList(lines)]


def json_of(shown: ShownRank) -> list[dict[str, Any]]:
    """Under `equivalent` a loss is that of all ranks together."""
    rank = None if shown.comparison.measured else shown.rank
    losses = _telling(shown).items()
    return [{"step": step, "rank": rank, "a": loss.a, "b": loss.b} for step, loss in losses]


def _telling(shown: ShownRank) -> dict[int, StepLoss]:
    result, first = shown.comparison.result, shown.comparison.summary.first
    steps = {shown.lag.loss_step if shown.lag else None, result.coverage.last_step}
    if result.equivalence:
        steps = {first.step if first else None, *result.equivalence.steps[-1:]}
    losses = {step: shown.losses.at(step) for step in sorted(s for s in steps if s is not None)}
    return {step: loss for step, loss in losses.items() if (loss.a, loss.b) != (None, None)}


def _line(where: str, loss: StepLoss, is_pair: bool) -> Paragraph:
    a, b = (literal("unknown" if value is None else f"{value:.9g}") for value in (loss.a, loss.b))
    if not is_pair or loss.differs is False:
        return paragraph(f"{where}: ", a, " in both" * is_pair)
    gap = abs(loss.b - loss.a) / abs(loss.a) if loss.a and loss.b is not None else 0
    apart = f" (relative gap {gap:.2g})" if gap and math.isfinite(gap) else ""
    return paragraph(f"{where}: A ", a, ", B ", b, Phrase(apart, Tone.MUTED), hang=2)
