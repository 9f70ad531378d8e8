"""No rule fits: say what is known, and what would tell more."""

from tracetui.comparison.step.origin import OriginKind
from tracetui.report.summary import Cause
from tracetui.trace.records import Kind

from ..result import CauseKind, Confidence
from .case import Case, placed
from .closer import closer_look
from .races import acquittal
from .settings import other_differences


def unknown(case: Case) -> Cause:
    if not case.sees_ops:
        evidence = "The ops here were not recorded in both runs."
        if case.record.kind is Kind.LOSS and case.diff.covers(""):
            evidence += " Suspect the labels, or the code that computes the loss."
        fix, snippet = closer_look(case)
    elif case.origin.birth is OriginKind.INHERITED:
        evidence = f"An input of {placed(case.record)} is older than this step, and differs."
        fix = "Mark that tensor, so that it is compared where it is made."
        snippet = 'run.mark("suspect", tensor)  # in every step'
    elif case.record.name == "aten.lift_fresh":
        evidence = f"A tensor made from Python or NumPy values at {case.record.source} differs."
        fix = "Code outside torch is not recorded. Mark what goes into it, to compare that too."
        snippet = 'run.mark("suspect", value)'
    else:
        evidence = f"The traces show that {placed(case.record)} differs, but not why."
        evidence += acquittal(case)
        fix = "Replay this step: an op that differs from its own replay is not deterministic."
        snippet = closer_look(case, replay=True)[1]
    return Cause(
        CauseKind.UNKNOWN, Confidence.NONE, evidence + other_differences(case), fix, snippet
    )
