"""Words where two runs of `model.generate()` part."""

from dataclasses import replace

from tracetui.comparison.generation import Parting

from ..summary import ComparisonSummary
from ..words import count


def with_parting(summary: ComparisonSummary, parting: Parting | None) -> ComparisonSummary:
    if parting is None:
        return summary
    return replace(summary, generation=parting, headline=f"{summary.headline} {_words(parting)}")


def _words(parting: Parting) -> str:
    if parting.token is not None:
        call = f" of generate() call {parting.call}" if parting.call else ""
        tokens = f"They part at generated token {parting.token}{call}, counted from 0."
    elif parting.equal_calls:
        tokens = f"The tokens are equal in {count(parting.equal_calls, 'call')} of generate()."
    else:
        tokens = "The tokens that generate() returned were not compared."
    # A token that was drawn otherwise is first seen as the input of the pass after it.
    is_same_call = parting.call in (None, parting.origin_call)
    is_earlier = parting.token is None or (parting.origin_pass or 0) < parting.token
    if parting.origin_pass is None or not (is_earlier or not is_same_call):
        return tokens
    call = f" of call {parting.origin_call}" if parting.origin_call or not is_same_call else ""
    return f"{tokens} The computation differs from pass {parting.origin_pass}{call} on."
