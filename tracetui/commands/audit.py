"""`tracetui audit TRACE`: a checklist for one run."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from tracetui.job.traces import open_trace
from tracetui.job.trainings import with_models
from tracetui.report.audit import audit_checklist, audit_document
from tracetui.report.export import text
from tracetui.report.verdict.trainings import name_training
from tracetui.trace.metadata import Guarantee

from .console import CommandError, Exit, emit
from .parsing import Parser, add_guarantee, path_name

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
    add = parser.add_argument
    add("trace", metavar="TRACE", type=path_name, help="a file, or a folder of ranks")
    add_guarantee(parser, "what to check for (default: the trace's own, or else rerun)")
    return parser.parse(arguments)


def run(options: Namespace) -> int:
    trace = open_trace(options.trace)
    ranks = (rank for each in trace.each_training for rank in each.ranks.values())
    if not any(rank.fingerprint or len(rank.index) for rank in ranks):
        raise CommandError(f"{trace.path}: nothing to audit, as its run never began a step")
    is_at_risk, audited = False, with_models(trace.each_training)
    for number, training in enumerate(trace.each_training, 1):
        if not any(training is each for each in audited):
            continue
        result = audit_checklist(training, options.guarantee and Guarantee(options.guarantee))
        if trace.trainings:
            name = name_training(training, number, len(trace.trainings))
            result = replace(result, headline=f"In {name}: {result.headline}")
        emit("\n" * (training is not audited[0]) + text.render(audit_document(result)))
        is_at_risk |= result.at_risk
    return Exit.DIVERGED if is_at_risk else Exit.OK
