"""`tracetui audit TRACE`: a checklist for one run."""

from argparse import Namespace
from collections.abc import Sequence

from tracetui.diagnose.audit import Audit, Item, audit
from tracetui.job.guarantees import PROMISES
from tracetui.job.traces import open_trace
from tracetui.report.lines import LABEL_WIDTH, Line, Span, labelled, paragraphs, plain, wrap
from tracetui.trace.metadata import Guarantee

from .console import emit
from .exits import CommandError, Exit
from .parsing import Parser, add_guarantee, nonempty

ROOM = 80 - LABEL_WIDTH

DESCRIPTION = """\
Check whether one run is set up for its guarantee: the settings that break it,
and each op that ran and is known to be nondeterministic, with its module, line
and fix. Ops are in a trace recorded with --level kernel.
The exit code is 1 if the guarantee is at risk, and 0 if no risk was found."""

EPILOG = """\
examples:
  tracetui record -o a.trace --level kernel --max-steps 3 -- python train.py
  tracetui audit a.trace
  tracetui audit a.trace --guarantee resume"""


def parse(arguments: Sequence[str]) -> Namespace:
    parser = Parser("tracetui audit", "tracetui audit TRACE [--guarantee G]", DESCRIPTION, EPILOG)
    parser.add_argument(
        "trace", metavar="TRACE", type=nonempty, help="a file, or a folder of ranks"
    )
    add_guarantee(parser, "what to check for (default: the trace's own, or else rerun)")
    return parser.parse(arguments)


def run(options: Namespace) -> int:
    trace = open_trace(options.trace)
    if not any(rank.fingerprint or len(rank.index) for rank in trace.ranks.values()):
        raise CommandError(f"{trace.path}: nothing to audit, as its run never began a step")
    result = audit(trace, options.guarantee and Guarantee(options.guarantee))
    emit(render(result))
    return Exit.DIVERGED if result.at_risk else Exit.OK


def render(result: Audit) -> str:
    promise = PROMISES[result.guarantee]
    findings = [_item(item) for item in result.items if item.fix or item.snippet]
    brief = [
        line for item in result.items if not (item.fix or item.snippet) for line in _item(item)
    ]
    lines = paragraphs(
        labelled("AT RISK" if result.at_risk else "CLEAR", wrap(result.headline, ROOM)),
        *findings,
        brief,
        labelled("Promise", wrap(promise.claim, ROOM))
        + labelled("Up to you", wrap(f"It also needs {'; '.join(promise.needs)}.", ROOM))
        + labelled("Read", wrap(result.covered, ROOM)),
    )
    return "".join(f"{plain(line).rstrip()}\n" for line in lines)


def _item(item: Item) -> list[Line]:
    text = wrap(f"{item.subject} {item.text} {item.fix}", ROOM)
    # Code is not wrapped, so that it can be pasted.
    return labelled(item.mark.value, text + [[Span(f"  {x}")] for x in item.snippet.splitlines()])
