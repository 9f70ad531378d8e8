"""Name the cause from the evidence in the traces. The first rule that fits answers."""

from collections.abc import Callable
from dataclasses import dataclass

from tracetui.store.metadata import Guarantee
from tracetui.store.records import Kind, Level, Phase

from .accounts import subject
from .align import Pair, Values
from .origin import Birth, Origin
from .rank import RankDiff
from .replays import proven_race
from .result import Cause, CauseKind, Confidence, Finding, SettingDifference, Unstable
from .step import StepDiff
from .words import change

# Ops that add from several threads in no fixed order, on the CPU or on a GPU.
_RACING_OPS = frozenset(
    f"aten.{name}{suffix}"
    for suffix in ("", "_")
    for name in (
        *("index_put", "_index_put_impl", "put", "index_copy", "index_add"),
        *("scatter", "scatter_add", "scatter_reduce"),
    )
)
_RACING_GPU_OPS = ("attention_backward", "convolution_backward", "embedding_dense_backward")
_IRRELEVANT_SETTINGS = ("env.PYTHONHASHSEED", "version.python", "version.numpy")


@dataclass(frozen=True)
class Case:
    rank: RankDiff
    diff: StepDiff
    origin: Origin
    finding: Finding
    resumed: bool
    both_ran_before: bool  # steps that --steps left out, or that could not be read
    fingerprint: tuple[SettingDifference, ...]
    unstable: tuple[Unstable, ...]
    guarantee: Guarantee

    @property
    def entry(self) -> Pair | None:
        """The record that holds the origin's arguments."""
        pair = self.origin.pair
        if pair.record.kind is Kind.OUTPUT and self.finding.module is not None:
            return self.diff.entry_of(pair)
        return pair if pair.record.kind is Kind.OP and pair.is_shared else None

    def arguments(self, *, rng: bool) -> list[Values]:
        found = self.entry.differing_arguments() if self.entry else []
        return [both for both in found if any(v and v.slot.name == "rng" for v in both) == rng]


def name_cause(case: Case) -> Cause:
    found = (rule(case) for rule in _RULES)
    return next((cause for cause in found if cause is not None), _unknown(case))


def _starting_state(case: Case) -> Cause | None:
    if case.finding.phase is not Phase.INIT:
        return None
    if case.both_ran_before:
        step = case.finding.step
        evidence = f"The state already differed before step {step}."
        return Cause(CauseKind.UNKNOWN, Confidence.NONE, evidence, "Compare the earlier steps.")
    if case.resumed:
        return Cause(
            CauseKind.STATE,
            Confidence.SHOWN,
            "The resumed run does not start from the state that the other had at this step.",
            "Save and load the model, optimizer and scaler whole, without casting or untying.",
        )
    return Cause(
        CauseKind.INIT,
        Confidence.SHOWN,
        "The runs differ before any training.",
        "Seed before building the model, and build the same modules in the same order.",
    )


def _unrecorded_write(case: Case) -> Cause | None:
    if case.origin.birth is Birth.GAP:
        return Cause(
            CauseKind.CORRUPTION,
            Confidence.LIKELY,
            "The tensor's memory changed while no recorded op wrote it.",
            "Look for a write through NumPy or an extension, or a missing stream sync. "
            "If there is none, rerun on another device.",
        )
    return None


def _generator(case: Case) -> Cause | None:
    if not case.arguments(rng=True):
        return None
    pair, entry = case.origin.pair, case.entry
    if pair is not entry and entry is not None:
        states = {v.digest for p in (entry, pair) for v in p.event.values if v.slot.name == "rng"}
        if len(states) < 2:  # the module drew nothing
            return None
    start = case.diff.context("rng")
    at_start = start is not None and any(a.slot.name == "torch" for a, _ in start.differing)
    if case.resumed and at_start:
        fix = "Save `torch.get_rng_state()` in the checkpoint, and restore it just before the loop."
    else:
        fix = "Seed both runs, and give code that is not training a `torch.Generator` of its own."
    evidence = f"{subject(pair.record)} drew from a generator whose state differs."
    return Cause(CauseKind.RNG, Confidence.SHOWN, evidence, fix)


def _data(case: Case) -> Cause | None:
    if case.finding.phase is not Phase.DATA:
        return None
    return Cause(
        CauseKind.DATA,
        Confidence.SHOWN,
        "The data differs before the model sees it.",
        "Seed the sampler and its workers, restore its place on resume, and sort sets and files.",
    )


def _hyperparameters(case: Case) -> Cause | None:
    changes = [change(values) for values in case.arguments(rng=False)]
    if case.finding.phase is Phase.OPTIMIZER and case.origin.pair.record.kind is not Kind.GRADIENT:
        changes = [change(values) for values in case.diff.hyperparameter_changes()] or changes
    if not changes:
        return None
    evidence = "; ".join(list(dict.fromkeys(changes))[:3]) + "."
    # A module's arguments need not be what changed its result.
    is_exact = case.origin.pair.record.kind in (Kind.OP, Kind.UPDATE) and case.finding.inputs_match
    sure = Confidence.SHOWN if is_exact else Confidence.LIKELY
    if case.resumed:
        fix = "Restore whatever sets this value, such as the scheduler, from the checkpoint."
        return Cause(CauseKind.STATE, sure, evidence, fix)
    return Cause(CauseKind.CONFIG, sure, evidence, "Give both runs the same value.")


def _other_kernels(case: Case) -> Cause | None:
    pair = case.origin.pair
    configs = [
        both for both in case.arguments(rng=False) if both[0] and both[0].slot.name == "config"
    ]
    evidence = f"The kernel's {change(configs[0])}." if configs else ""
    if pair.ran_other_kernels:
        evidence = "The op launched other kernels, or other launch shapes."
    if case.origin.birth is not Birth.COMPUTED or not evidence:
        return None
    return Cause(
        CauseKind.CONFIG,
        Confidence.SHOWN,
        f"{evidence} That is autotuning or a library change, not a race.",
        "Set `torch.backends.cudnn.benchmark = False`, pin or cache autotuned configs, "
        "and use the same library versions.",
    )


def _caught_by_replay(case: Case) -> Cause | None:
    first = case.finding
    for each in case.unstable if case.origin.birth is Birth.COMPUTED else ():
        there = each.finding
        if (there.op, there.module, there.phase) == (first.op, first.module, first.phase):
            return proven_race(each)
    return None


def _settings(case: Case) -> Cause | None:
    if case.finding.inputs_match is False:
        return None
    now = case.diff.context("settings")
    changes = {a.slot.name: change((a, b)) for a, b in (now.differing if now else ())}
    for each in case.fingerprint:
        if each.key not in _IRRELEVANT_SETTINGS:
            changes.setdefault(each.key, f"{each.key} is {each.a} in A and {each.b} in B")
    if not changes:
        return None
    evidence = "; ".join(list(changes.values())[:3]) + "."
    return Cause(CauseKind.CONFIG, Confidence.LIKELY, evidence, "Give both runs the same settings.")


def _other_code(case: Case) -> Cause | None:
    record = case.origin.pair.record
    if case.origin.birth is not Birth.ONE_SIDED or record.kind not in (Kind.OP, Kind.OUTPUT):
        return None
    if "scaled_dot_product" in record.name:
        evidence = f"Only one run used {record.name}, so they chose different attention backends."
        fix = "Pin one backend with `torch.nn.attention.sdpa_kernel`."
        return Cause(CauseKind.CONFIG, Confidence.LIKELY, evidence, fix)
    return Cause(
        CauseKind.CONTROL_FLOW,
        Confidence.SHOWN,
        "The runs took different code paths.",
        "Run the same code: formulas that are equal on paper round differently.",
    )


def _race(case: Case) -> Cause | None:
    record = case.origin.pair.record
    on_gpu = any(slot.device.startswith("cuda") for slot in record.outputs)
    races = record.name in _RACING_OPS or (on_gpu and record.name.endswith(_RACING_GPU_OPS))
    if case.origin.birth is not Birth.COMPUTED or not races:
        return None
    return Cause(
        CauseKind.NONDETERMINISTIC_OP,
        Confidence.LIKELY,
        f"Tensors, arguments and settings match, and {record.name} has no fixed order of writes.",
        "Call `torch.use_deterministic_algorithms(True)` before training.",
    )


def _unknown(case: Case) -> Cause:
    step = case.finding.step
    if case.diff.level < Level.KERNEL or not case.diff.covers(case.finding.module):
        evidence = "The ops here were not recorded in both runs."
        fix = f"Record both runs again with `--level kernel --steps {step}:{step + 1}`."
        if case.resumed:
            fix += " Give the resumed run `--first-step`, so that both count alike."
    else:
        evidence = "The traces show where the bits parted, but not why."
        fix = "Record one side twice: if it differs from itself here, the op is not deterministic."
    return Cause(CauseKind.UNKNOWN, Confidence.NONE, evidence, fix)


_RULES: tuple[Callable[[Case], Cause | None], ...] = (
    _starting_state,
    _unrecorded_write,
    _generator,
    _other_kernels,
    _data,
    _hyperparameters,
    _caught_by_replay,
    _settings,
    _other_code,
    _race,
)
