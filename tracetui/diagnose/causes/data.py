"""The model was given other data."""

from tracetui.comparison.step.origin import OriginKind
from tracetui.report.summary import Cause
from tracetui.report.words import change, shown, type_words
from tracetui.trace.records import Kind, Level, Phase, Role

from ..result import CauseKind, Confidence
from . import generators
from .arguments import SAVE_COUNTER
from .arrivals import (
    arrivals_in,
    first_arrival,
    goes_around_the_inputs,
    is_given,
    may_come_from_a_model,
)
from .case import Case, both_ways, listed, name_of, placed
from .closer import closer_look
from .generators import Story
from .over_time import is_steady, past_of
from .rng import drew_apart, story_of_op

SORT_SETS = "names = sorted(set(names))  # and sorted(os.listdir(path)); or set PYTHONHASHSEED=0"
_SKIP_AHEAD = """\
sampler.set_epoch(epoch)  # the epoch and `done`, its finished batches, come from the checkpoint
batches = itertools.islice(loader, done, None)"""
_SEED_WORKERS = """\
def seed_worker(_):
    dataset = torch.utils.data.get_worker_info().dataset
    dataset.rng = np.random.default_rng(torch.initial_seed())
loader = DataLoader(dataset, num_workers=2, worker_init_fn=seed_worker)"""


def batch(case: Case) -> Cause | None:
    if case.finding.phase is not Phase.DATA or _is_the_ops_doing(case):
        return None
    if goes_around_the_inputs(case) or may_come_from_a_model(case):
        return None
    if (cause := _other_batch_size(case)) is not None:
        return cause
    explanations = (
        _other_place,
        _constant,
        _random_op,
        _generators,
        _counter,
        _loader_settings,
        hash_seed,
        _other_code,
    )
    found = (explain(case) for explain in explanations)
    story = next((each for each in found if each is not None), None) or any_source(case)
    evidence = f"{_what_differs(case)} {story.evidence}"
    return Cause(CauseKind.DATA, Confidence.SHOWN, evidence, story.fix, story.snippet)


def ran_out(case: Case) -> Cause | None:
    """Under DDP's `join`, a rank with no batch left still takes part in the step."""
    if case.origin.birth is not OriginKind.ONE_SIDED or case.record.kind is not Kind.GRADIENT:
        return None
    idle = [
        side.name
        for side in case.sides
        if not any(record.kind in (Kind.INPUT, Kind.LOSS) for record, _ in side.records(case.step))
    ]
    if len(idle) != 1:
        return None
    evidence = f"{idle[0]} ran no forward pass in this step, as when its batches have run out."
    fix = "Give each rank the same number of batches in both runs."
    return Cause(CauseKind.DATA, Confidence.LIKELY, evidence, fix, "print(len(loader))")


def labels(case: Case) -> Cause | None:
    """Tensors that go to the loss and to no module."""
    symptom = case.symptom
    if symptom is not None and is_target(case) and case.finding.inputs_match is not True:
        story = hash_seed(case) or any_source(case)
        evidence = f"The target of {placed(symptom.record)} differs. {story.evidence}"
        return Cause(CauseKind.DATA, Confidence.SHOWN, evidence, story.fix, story.snippet)
    has_batch = any(pair.record.kind is Kind.BATCH for pair in case.before)
    if case.record.kind is not Kind.LOSS or case.sees_ops or has_batch:
        return None
    hashed = hash_seed(case)
    if hashed is None or case.diff.level is Level.STEP:
        return None
    evidence = f"The model's results are equal, so suspect the labels. {hashed.evidence}"
    return Cause(CauseKind.DATA, Confidence.LIKELY, evidence, hashed.fix, hashed.snippet)


def is_target(case: Case) -> bool:
    symptom = case.symptom
    return symptom is not None and symptom.a.slot.name in ("target", "targets")


def _what_differs(case: Case) -> str:
    record, arrival = case.record, first_arrival(case)
    if record.kind is Kind.OP and (arguments := case.arguments()):
        return f"In {placed(record)}, {change(arguments[0])}."
    if record.name == "aten.lift_fresh":
        return f"A tensor made from Python or NumPy values at {record.source} differs."
    if case.origin.birth is OriginKind.ONE_SIDED and not case.resumed:
        return f"The data differs, and only {case.origin.side} made it with {placed(record)}."
    if arrival is None or arrival.record.kind is not Kind.BATCH:
        return f"The data differs where it goes into {placed((arrival or case).record)}."
    names = [a.slot.name for a, _ in arrival.differing if a.is_tensor]
    equal = [
        a.slot.name for a, _ in arrival.values if a and a.is_tensor and a.slot.name not in names
    ]
    same = f", and not in {listed(equal)}" if equal else ""
    return f"The batch from {placed(arrival.record)} differs in {listed(names)}{same}."


def _is_the_ops_doing(case: Case) -> bool:
    """Preprocessing can race, follow the thread count or use a lost counter, like any other op."""
    reads = any(slot.role is Role.TENSOR for slot in case.record.inputs)
    if case.origin.birth is not OriginKind.COMPUTED or not reads:
        return False
    return not case.arguments() or (case.resumed and not generators.in_play(case))


def _other_batch_size(case: Case) -> Cause | None:
    """Samples of uneven length differ in size too, so a setting or a whole ratio is needed."""
    arrival = first_arrival(case)
    tensors = [both for both in arrival.differing if is_given(both[0])] if arrival else []
    sizes = sorted(size for value in tensors[0] for size in value.slot.shape[:1]) if tensors else []
    if arrival is None or len(set(sizes)) != 2:
        return None
    is_set = any(case.setting(f"loader.{name}") for name in ("batch_size", "drop_last"))
    is_split = case.step == case.original.first and sizes[0] and not sizes[1] % sizes[0]
    if not (is_set or is_split):
        return None
    a, b = (type_words(value.slot.dtype, value.slot.shape) for value in tensors[0])
    return Cause(
        CauseKind.CONFIG,
        Confidence.SHOWN if is_set else Confidence.LIKELY,
        f"The batch size differs: {placed(arrival.record)} has {a} in A and {b} in B.",
        "Use the same batch size, `drop_last` and gradient accumulation in both runs.",
        f"batch_size = {tensors[0][0].slot.shape[0]}",
    )


def _other_place(case: Case) -> Story | None:
    """One run's batch is the other's of another step."""
    pair = first_arrival(case)
    if pair is None:
        return None
    arrival, original, restored = pair.record, case.original, case.restored
    wanted = arrivals_in(restored, case.step, arrival) - arrivals_in(original, case.step, arrival)
    steps = [original.first, *original.around(case.step)] if wanted else []
    for step in steps:
        if step != case.step and wanted & arrivals_in(original, step, arrival):
            evidence = f"{restored.name}'s data here is {original.name}'s of step {step}"
            if not case.resumed:
                fix = "Seed the sampler, and let no other code take batches from its iterator."
                return Story(f"{evidence}: the order differs.", fix, generators.OWN_LOADER)
            fix = "Save the epoch and the place in it, and restore both."
            return Story(f"{evidence}: the sampler's place was not restored.", fix, _SKIP_AHEAD)
    return None


def _constant(case: Case) -> Story | None:
    arguments = case.arguments()
    if case.record.kind is not Kind.OP or not arguments or case.resumed or not is_steady(case):
        return None
    name, value = name_of(arguments[0]), shown(arguments[0][0])
    return Story(
        "Each run keeps its value from step to step, so suspect a setting of the preprocessing.",
        "Give both runs the same value.",
        f"# {case.record.source}: {name} = {value}, in both runs",
    )


def _counter(case: Case) -> Story | None:
    arguments = case.arguments() if case.resumed else []
    past, is_seen = past_of(case, case.record, arguments[0]) if arguments else ("", False)
    fix = "Restore the Python value that this comes from, such as a step counter or a schedule."
    return Story(past.strip(), fix, SAVE_COUNTER) if is_seen else None


def _random_op(case: Case) -> Story | None:
    for pair in case.before:
        if pair.record.phase is Phase.DATA and drew_apart(pair):
            lead, story = story_of_op(case, pair)
            return Story(f"Before that, {lead} {story.evidence}", story.fix, story.snippet)
    return None


def _generators(case: Case) -> Story | None:
    names = generators.in_play(case)
    arrival = first_arrival(case)
    is_loaded = arrival is not None and arrival.record.kind is Kind.BATCH
    in_view = case.sees_ops and not (is_loaded and _workers(case))
    if not in_view and generators.differs(case, "torch", case.step):
        drew = any(s.moved(at, "torch") for s in case.sides for at in (case.step - 1, case.step))
        names += ["torch"] if drew or is_loaded else []
    for name in names:
        story = generators.story(case, name)
        use = "seeds shuffling and workers" if name == "torch" and is_loaded else "is in use"
        lead = f"The likely source is {generators.NAMES[name]}, which {use} and differs."
        return Story(f"{lead} {story.evidence}", story.fix, story.snippet)
    return None


def _workers(case: Case) -> bool:
    return any(side.trace.fingerprint.get("loader.num_workers") for side in case.sides)


def _loader_settings(case: Case) -> Story | None:
    changed = [each for each in case.fingerprint if each.key.startswith("loader.")]
    if not changed:
        return None
    evidence = f"The loaders differ: {'; '.join(map(both_ways, changed[:2]))}."
    if case.setting("loader.num_workers"):
        evidence += " Each worker has generators of its own."
    snippet = "\n".join(f"# {each.key.removeprefix('loader.')}={each.a!r}" for each in changed[:4])
    return Story(evidence, "Build the DataLoader alike in both runs.", snippet)


def _other_code(case: Case) -> Story | None:
    if (
        case.origin.birth is not OriginKind.ONE_SIDED
        or case.record.kind is not Kind.OP
        or case.resumed
    ):
        return None
    return Story(
        "Suspect other code, or a branch or a size that follows the data.",
        "Prepare the data with the same code, from the same samples, in both runs.",
        f"# {case.record.source}: take the same branch in both runs",
        is_shown=False,
    )


def hash_seed(case: Case) -> Story | None:
    setting = case.setting("env.PYTHONHASHSEED")
    if setting is None:
        return None
    evidence = f"{both_ways(setting)}, which changes the order of a set of strings."
    return Story(evidence, "Sort every set before its order is used.", SORT_SETS, is_shown=False)


def any_source(case: Case) -> Story:
    """No generator that the traces hold explains it."""
    runs = [side.trace.fingerprint for side in case.sides]
    suspects = ["a generator object", "the order of files"]
    if generators.differs(case, "numpy", case.step):
        suspects.insert(0, "`numpy.random` before the first step")
    if generators.differs(case, "python", case.step):
        suspects.insert(0, "Python's `random` before the first step")
    if any(not str(run.get("env.PYTHONHASHSEED")).isdecimal() for run in runs):
        suspects.append("the order of a set")
    if case.resumed:
        suspects.insert(0, "an epoch or place that was not restored")
    evidence = f"The traces do not show why. Suspect {', '.join(suspects[:-1])} or {suspects[-1]}."
    if _workers(case):
        fix = "Seed each worker's generator objects, and sort sets and files."
        return Story(f"{evidence} Workers are not recorded.", fix, _SEED_WORKERS, is_shown=False)
    fix = "Seed every generator, and sort sets and files."
    snippet = f"recorder.deterministic(seed=0)\nrng = np.random.default_rng(0)\n{SORT_SETS}"
    if case.resumed:
        fix, snippet = (
            "Restore the epoch, the place in it and the sampler's generator.",
            _SKIP_AHEAD,
        )
    if not case.sees_ops:
        advice, commands = closer_look(case)
        fix, snippet = f"{fix} To find the line: {advice}", commands
    return Story(evidence, fix, snippet, is_shown=False)
