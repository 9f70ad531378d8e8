"""The rules as a whole: found, exercised, ranked and worded. The traces are written by hand."""

import ast
import importlib
import pkgutil
import random
import re
import sys
import textwrap
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from string import Formatter
from types import SimpleNamespace

import pytest

from tests.diagnose.jobs import EXERCISED_RULES, wins
from tests.scripted_runs import Script
from tests.store.building import TENSOR, op, step, write
from tests.training import summary_of
from tracetui.diagnose import ranking, rules
from tracetui.diagnose.arguments import Slip
from tracetui.diagnose.audit.survey import OpSite
from tracetui.diagnose.diagnosis import Diagnosis, diagnose, explain_collective, explain_replicas
from tracetui.diagnose.generators import Draw
from tracetui.diagnose.hazards import CATALOGUE, DeterminismLevel
from tracetui.diagnose.ranking import Directness, Specificity, ranked, rule
from tracetui.diagnose.result import (
    GUESSES,
    CauseKind,
    Evidence,
    SettingDifference,
    likely,
    shown,
)
from tracetui.diagnose.rules import all_rules
from tracetui.diagnose.rules.data import DataSuspect
from tracetui.diagnose.rules.python_values import Variation
from tracetui.diagnose.sources import Suspect
from tracetui.job.guarantees import check
from tracetui.report import audit
from tracetui.report.causes import (
    WORDING,
    cause_of,
    closer_look,
    computation,
    inputs,
    sources,
    state,
    templates,
    yields,
)
from tracetui.store.reading.reader import RankTrace
from tracetui.trace.metadata import Guarantee
from tracetui.trace.records import Kind, Launch, Level, Phase, Record

STEP = Level.STEP
WEIGHT = Record(Kind.STATE, Phase.OPTIMIZER, STEP, "weight", "Net", "fc", outputs=(TENSOR,))
GRADIENT = WEIGHT._replace(kind=Kind.GRADIENT)
LOSS = Record(Kind.LOSS, Phase.FORWARD, STEP, "loss", outputs=(TENSOR._replace(writer=1),))


@pytest.fixture
def summary_of_step(tmp_path):
    """Of two one-step runs, each given as its records and their digests."""

    def summary(a, b):
        paths = []
        for name, (records, digests) in ("a", a), ("b", b):
            written = step(0, records)
            written.digests[:] = digests
            paths.append(write(tmp_path / name, [written]))
        return summary_of(*paths)

    return summary


def other_result(a, b):
    """Two runs whose op gives the loss other bits."""
    return ([a, LOSS], [1, 2, 2]), ([b, LOSS], [1, 3, 3])


def test_every_rule_has_a_test_in_which_it_wins():
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name.startswith("test_"):
            importlib.import_module(f"tests.diagnose.{module.name}")
    assert {each.id for each in all_rules()} == EXERCISED_RULES


@wins("kernel-choice")
def test_other_launches(summary_of_step, explained):
    a, b = (op(kernels=(Launch("gemm", (blocks, 1, 1)),)) for blocks in (4, 8))
    assert "not a race" in explained(summary_of_step(*other_result(a, b))).evidence


@wins("attention-backend")
def test_a_fused_attention_op(summary_of_step, explained):
    runs = other_result(op("aten._scaled_dot_product_flash_attention"), op("aten.bmm"))
    cause = explained(summary_of_step(*runs))
    assert cause.evidence.endswith("and B separate ops.")
    assert cause.other_rules == ("code-path", "unknown")


@wins("compilation")
def test_a_compiled_kernel(summary_of_step, explained):
    runs = other_result(op("aten.gelu"), op("cpp_fused_gelu_0"))
    assert "Only B ran compiled code" in explained(summary_of_step(*runs)).evidence


@wins("out-of-batches")
def test_a_step_without_a_forward_pass(summary_of_step, explained):
    busy = [op(), LOSS, GRADIENT, WEIGHT], [1, 2, 2, 3, 4]
    cause = explained(summary_of_step(busy, ([WEIGHT], [5])))
    assert cause.evidence.startswith("B ran no forward pass")
    assert cause.other_rules[0] == "frozen-parameter"


@wins("earlier-steps")
def test_a_window_that_starts_after_the_origin(tmp_path, explained):
    summary = Script(parts=2).compare(tmp_path, steps=(5, 8)).summary
    assert "already differed before step 5" in explained(summary).evidence


def always(id, directness, specificity, conclude=likely, **options):
    return rule(id, directness, specificity, **options)(lambda _: conclude(CauseKind.CONFIG))


def test_the_ranking_does_not_depend_on_the_order_of_the_rules():
    parent = always("parent", Directness.INPUT, Specificity.MANY_FAULTS)
    best_first = [
        always("most-direct", Directness.ORIGIN, Specificity.ANY_FAULT),
        always("more-specific", Directness.INPUT, Specificity.FEW_FAULTS),
        always("z-refinement", Directness.ORIGIN, Specificity.ONE_FAULT, refines=parent),
        always("a-refinement", Directness.SETTING, Specificity.ONE_FAULT, refines=parent),
        parent,
        always("z-shown", Directness.OP, Specificity.ONE_FAULT, shown),
        always("a-tie", Directness.OP, Specificity.ONE_FAULT),
        always("b-tie", Directness.OP, Specificity.ONE_FAULT),
    ]
    for seed in range(5):
        shuffled = random.Random(seed).sample(best_first, len(best_first))
        assert [each.rule for each in ranked(None, shuffled)] == [each.id for each in best_first]


def test_a_refinement_is_under_its_parents_guard():
    parent = always("parent", Directness.INPUT, Specificity.ANY_FAULT, guard=lambda _: False)
    child = always("child", Directness.ORIGIN, Specificity.ONE_FAULT, refines=parent)
    assert ranked(None, [parent, child]) == ()


@pytest.fixture
def add_rules(tmp_path, monkeypatch):
    """Put one more module among the rules."""

    def add(source):
        (tmp_path / "toy.py").write_text(source)
        monkeypatch.setattr(rules, "__path__", [*rules.__path__, str(tmp_path)])
        all_rules.cache_clear()

    yield add
    sys.modules.pop(f"{rules.__name__}.toy", None)
    all_rules.cache_clear()


EXAMPLE = textwrap.dedent(ranking.__doc__.partition(":\n\n")[2].rpartition("\n\n")[0])


def test_the_documented_rule_wins_from_one_new_file(add_rules, summary_of_step):
    add_rules(EXAMPLE)
    cause = summary_of_step(*other_result(op("aten.tanh"), op("aten.tanh"))).cause
    assert (cause.rule, cause.other_rules) == ("saturation", ("unknown",))
    assert cause.evidence == "Saturated: module is fc."
    assert [(each.code, each.data) for each in cause.evidence_details] == [
        ("saturated", {"module": "fc"})
    ]
    assert cause.fix


def test_two_rules_cannot_share_an_id(add_rules):
    add_rules(EXAMPLE.replace('"saturation"', '"unknown"'))
    with pytest.raises(ValueError, match="'unknown'"):
        all_rules()


def evidence_in_source():
    """The names that the rules and the audit give to each code's values."""
    found = defaultdict(set)
    for file in Path(ranking.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Evidence":
                code, *record = node.args
                found[code.value] |= {each.arg for each in node.keywords}
                found[code.value] |= {"record"} if record else set()
    return found


def test_every_row_of_wording_uses_only_what_its_evidence_holds():
    tables = (
        state.WORDING,
        inputs.WORDING,
        sources.WORDING,
        computation.WORDING,
        yields.WORDING,
        audit.WORDING,
    )
    rows = [row for table in tables for row in table.items()]
    assert len(dict(rows)) == len(rows)
    context = {"text", "fix", "snippet", "race", "original", "restored", "resumed", "has_ops"}
    context |= {"has_streams", "lacks_ops", "lacks_objects", "previous_step", "again", "replay"}
    context |= {"guarantee", "record_ops", "names", "place"}
    given = evidence_in_source()
    for key, row in rows:
        code, *condition = (key,) if isinstance(key, str) else key
        assert code in given and code in dict(rows)
        fields = [each for part in row for each in Formatter().parse(part) if each[1]]
        used = {re.match(r"\w+", name)[0] for _, name, _, _ in fields}
        assert used | set(condition) <= given[code] | context, key
        assert {how for _, _, how, _ in fields} <= {"", ",", *templates.SPELLINGS}, key


def test_every_row_of_wording_can_be_filled(tmp_path):
    """With every value set, each variant is filled too. Few of them are reached by training."""
    facts = diagnose(Script(parts=2).compare(tmp_path).result).facts
    both = next(pair.differing[0] for pair in facts.onward if pair.differing)
    tensor = replace(both[0], slot=TENSOR)
    setting = SettingDifference("env.OMP_NUM_THREADS", "1", None)
    draw = Draw("aten.rand", None, "train.py:3", (), 0)
    site = OpSite("aten.put", Phase.FORWARD, "Net", "fc", None)
    suspect = Suspect("listing", "os.listdir", "train.py:2")
    by_names = {
        "record counterpart eval_pass training_module reader": op(),
        "made_by rebuilt_by other read_by": op(),
        "step equal_at equal_before since calls mismatches group cpu_threads": 3,
        "done held world_size previous_step": 3,
        "records": (WEIGHT, GRADIENT),
        "a b": tensor,
        "change config argument step_counts": both,
        "changes values": (both, (None, tensor)),
        "setting hash_seed commit seeds workers": setting,
        "settings": (setting,),
        "draw draw_in_a": draw,
        "training_dropout module": ("Net", "drop"),
        "ranks steps backward_passes": (1, 2),
        "differing equal slots keys code_keys unseeded ops outside names": ("x", "y"),
        "generator": "numpy",
        "slip": Slip.AHEAD,
        "variation": Variation.IRREGULAR,
        "suspects": (suspect, replace(suspect, caller="train.py:1", in_worker=True)),
        "suspect": suspect,
        "first epochs": (1, 0),
        "hazard": CATALOGUE[0],
        "mode": DeterminismLevel.WARN_ONLY,
        "requirement": check({}, Guarantee.RERUN)[0].requirement,
        "sites": (site,),
        "again replay": closer_look(facts),
    }
    usual = {name: value for names, value in by_names.items() for name in names.split()}
    unusual = {
        "data-source-unknown": {"suspects": tuple(DataSuspect)},
        "initial-weights-differ": {"suspects": ("unfilled",)},
        "attention-backends-differ": {"a": op(), "b": None},
        "writers-differ": {"a": op(), "b": op()},
        "strides-differ": {"a": (1, 2), "b": ()},
        "optimizers-differ": {"a": "Adam#2", "b": "SGD"},
        "resharded-state-differs": {"differing": 1, "records": 2},
        "settings-differ": {"op": op()},
    }
    context = "original restored resumed has_ops lacks_ops lacks_objects previous_step again replay"
    context += " has_streams guarantee record_ops names place"
    for code, names in evidence_in_source().items():
        data = {name: usual.get(name, "x") for name in (*names, *context.split())}
        evidence = Evidence(code, **data | unusual.get(code, {}))
        assert any(templates.fill({**WORDING, **audit.WORDING}, evidence)), code


HEDGE = re.compile(r"\b(likely|suspect|may|might|perhaps|not (show )?why)\b", re.IGNORECASE)


def test_no_rule_can_call_a_guess_shown():
    """Each row that hedges is listed as a guess, and `shown` alone can give that confidence."""
    for key, row in WORDING.items():
        code, *condition = (key,) if isinstance(key, str) else key
        if HEDGE.search(row.text):
            evidence = Evidence(code, **dict.fromkeys(condition, True))
            assert shown(CauseKind.DATA, evidence).confidence == "likely", key
    assert set(WORDING) >= GUESSES
    for file in Path(ranking.__file__).parent.rglob("*.py"):
        ways_around = r"\bExplanation\(|confidence=|(?<!is )Confidence\.SHOWN"
        assert file.name == "result.py" or not re.search(ways_around, file.read_text()), file


def test_a_longer_run_costs_the_rules_no_more_reads(tmp_path, monkeypatch):
    def reads(steps):
        (tmp_path / str(steps)).mkdir()
        result = Script(range(steps), parts=steps // 2).compare(tmp_path / str(steps)).result
        numbers = []
        with monkeypatch.context() as patch:
            read = RankTrace.read
            patch.setattr(RankTrace, "read", lambda self, n: numbers.append(n) or read(self, n))
            assert diagnose(result).causes
        return len(numbers)

    assert 0 < reads(600) <= reads(60)


@pytest.mark.parametrize(
    ("found", "id", "words"),
    [
        ({"at_start": True}, "replica-start", "start from different copies"),
        ({"tensors": 1, "minority": (2,)}, "replica-write", "changed on rank 2"),
        ({"may_be_swapped": True}, "replica-eval", "ran an eval pass"),
        ({"is_unreduced": True}, "replica-unreduced", "did not reduce"),
        ({}, "replica-update", "updated their copies differently"),
    ],
)
def test_replicas_that_disagree(found, id, words):
    usual = {"at_start": False, "tensors": 3, "minority": (), "may_be_swapped": False, "step": 4}
    usual["is_unreduced"] = False
    cause = cause_of(Diagnosis((), (explain_replicas(SimpleNamespace(**usual | found)),)))
    assert cause.rule == id
    assert words in cause.evidence


def test_a_collective_names_only_the_settings_of_communication():
    no_buckets = SimpleNamespace(context=lambda _: None)
    found = SimpleNamespace(unread_ranks=(), unaffected_ranks=(), diff=no_buckets)
    algorithm = SettingDifference("env.NCCL_ALGO", "Ring", "Tree")
    candidate = explain_collective(found, [replace(algorithm, key="env.LANG"), algorithm])
    cause = cause_of(Diagnosis((), (candidate,)))
    assert cause.rule == "collective-order"
    assert cause.evidence.endswith("differs. env.NCCL_ALGO is Ring in A and Tree in B.")
