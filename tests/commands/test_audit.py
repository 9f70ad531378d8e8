"""`tracetui audit` on real runs."""

import numpy as np
import pytest
import torch

from tests.diagnose.jobs import Layer, Lookup, looking_up
from tests.training import mlp, train
from tracetui.diagnose import audit as auditing
from tracetui.job.paths import claim
from tracetui.job.traces import open_trace
from tracetui.report.audit import audit_checklist
from tracetui.trace.metadata import Ending, EndKind, Guarantee, Header
from tracetui.trace.records import Level


@pytest.fixture(autouse=True)
def mode_put_back():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def audited(recorded, call):
    def audit(script, level="kernel", *flags, **options):
        done = call("audit", recorded(lambda _: script(), level, **options), *flags)
        assert not done.err
        return done.code, " ".join(done.out.split())

    return audit


def test_a_racing_op_with_its_module_line_count_and_fix(audited):
    code, text = audited(looking_up)
    line = Lookup.forward.__code__.co_firstlineno + 1
    assert code == 1
    assert "aten.index_put ran 2 times in the backward phase of lookup" in text
    assert f"jobs.py:{line}." in text
    assert "torch.use_deterministic_algorithms(True)" in text


@pytest.mark.parametrize("how", [{"rows": 100}, {"threads": 1}])
def test_the_same_op_is_no_risk_where_it_cannot_race(audited, how):
    code, text = audited(lambda: looking_up(**how))
    assert code == 0
    assert "No op that is known to race" in text


def test_deterministic_mode_clears_it(audited):
    torch.use_deterministic_algorithms(True)
    code, text = audited(looking_up)
    assert code == 0
    assert "aten.index_put ran under deterministic mode" in text


def test_deterministic_mode_switched_off_around_backward(audited):
    def script():
        torch.use_deterministic_algorithms(True)
        looking_up(steps=1, before_backward=lambda _: torch.use_deterministic_algorithms(False))

    code, text = audited(script)
    assert code == 1
    assert "aten.index_put ran 1 time" in text


def test_deterministic_mode_switched_off_in_mid_run(audited):
    def script():
        torch.set_num_threads(2)
        train(before_step=lambda step: torch.use_deterministic_algorithms(step < 3))

    code, text = audited(script, "layer")
    assert code == 1
    assert "torch.deterministic_algorithms is False from step 3" in text


@pytest.mark.parametrize(("level", "options"), [("layer", {}), ("kernel", {"only": ["fc1"]})])
def test_without_every_op_a_plain_run_is_neither_at_risk_nor_proven(audited, level, options):
    torch.set_num_threads(2)
    code, text = audited(train, level, **options)
    assert code == 0
    assert "This is no proof." in text
    assert "tracetui record -o ops.trace --level kernel --max-steps 3" in text


def test_an_unseeded_run_is_at_risk_except_for_a_reshard(audited):
    def script():
        torch.seed()
        train()

    code, text = audited(script, "step")
    assert code == 1
    assert "torch.manual_seed(0)" in text
    assert audited(script, "step", "--guarantee", "reshard")[0] == 0


def test_the_traces_own_guarantee_is_the_default(audited):
    noisy = Layer(lambda x: x * np.random.rand())
    _, text = audited(lambda: train(mlp(mid=noisy)), "step", guarantee="resume")
    assert "the resume guarantee" in text
    assert "every generator that training draws on: numpy.random" in text


def test_a_change_in_mid_run_is_placed_though_steps_are_passed_over(audited, monkeypatch):
    monkeypatch.setattr(auditing, "STEPS_WITHOUT_OPS", 4)
    _, text = audited(
        lambda: train(steps=20, before_step=lambda n: n == 9 and torch.set_num_threads(2)), "step"
    )
    assert "torch.num_threads changed from 1 to 2 at step 9" in text
    assert "4 evenly spaced steps of 20" in text


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_what_replay_caught(audited):
    calls = iter(range(1000))
    library = torch.library.Library("aten", "IMPL")
    library.impl("sinh", lambda x: x + next(calls), "CPU")
    try:
        code, text = audited(lambda: train(mlp(mid=Layer(torch.sinh)), steps=2), replay=True)
    finally:
        library._destroy()
    assert code == 1
    assert "aten.sinh differed from its own replay in 2 of 2 calls" in text


def test_ranks_share_a_line_and_a_missing_one_is_said(tmp_path):
    for rank in range(3):
        header = Header("job", Level.STEP, rank, 4)
        writer = claim(tmp_path / "job", header, force=False)
        writer.fingerprint({"gpu.model": "H100", "cudnn.benchmark": rank > 0, "seed.torch": 0})
        writer.close(Ending(EndKind.FINISHED))
    result = audit_checklist(open_trace(tmp_path / "job"), Guarantee.RERUN)
    (line,) = [each for each in result.risks if each.subject == "cudnn.benchmark"]
    assert line.text.endswith("(On ranks 1, 2.)")
    assert "holds 3 of 4 ranks." in [each.text for each in result.items]


def test_bad_input_is_one_line(call, write_trace):
    for arguments, words in [
        (["missing.trace"], "missing.trace"),
        ([write_trace("empty.trace", steps=0)], "nothing to audit"),
        (["a.trace", "--guarantee", "resum"], "did you mean resume?"),
    ]:
        assert words in call("audit", *arguments).error
