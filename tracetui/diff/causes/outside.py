"""A tensor made from Python or NumPy values differs, and no global generator explains it."""

from ..result import Cause, CauseKind, Confidence
from ..step.origin import Birth
from .case import Case
from .data import any_source, hash_seed
from .history import History


def from_python(case: Case) -> Cause | None:
    record = case.record
    if record.name != "aten.lift_fresh" or case.origin.birth is not Birth.COMPUTED:
        return None
    lead = f"A tensor made from Python or NumPy values at {record.source} differs."
    story = hash_seed(case)
    if case.is_forward and (story is not None or not record.nested):
        story = story or any_source(case)
        evidence = f"{lead} {story.evidence}"
        return Cause(CauseKind.DATA, Confidence.LIKELY, evidence, story.fix, story.snippet)
    if case.resumed and case.step == case.restored.first:
        return Cause(
            CauseKind.STATE,
            Confidence.LIKELY,
            f"{lead} It does so from the resume on, so suspect an object that was not restored.",
            "Save whatever these values come from, such as a list or a NumPy generator.",
            'checkpoint["numpy"] = rng.bit_generator.state  # when saving\n'
            'rng.bit_generator.state = checkpoint["numpy"]  # on resume',
        )
    a = case.sides[0]
    now, following = _made(case, a, case.step), _made(case, a, case.step + 1)
    if case.step == case.original.first and following and following != now:
        return Cause(
            CauseKind.RNG,
            Confidence.LIKELY,
            f"{lead} It does so from the first step on, and is new in each step, so suspect a "
            "generator object. Those are not recorded.",
            "Give every generator object a seed.",
            "rng = np.random.default_rng(0)  # or random.Random(0)",
        )
    return None


def _made(case: Case, side: History, step: int) -> list[list[int]]:
    place = case.record.name, case.record.source
    return [digests for r, digests in side.records(step) if (r.name, r.source) == place]
