"""A signal or a bug may strike at any line of the recorder. Each is tried all along a short run."""

import copy
import gc
import inspect
import itertools
import os
import signal
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch

import recorder
from recorder.probes.ops.operands import Operands
from recorder.tensors.reader import SlotReader
from recorder.torch_compat.eager import mode_stack
from tests.training import LEVELS, batches, mlp, summary_of, update
from tracetui.job.traces import open_trace
from tracetui.trace.metadata import Ending, EndKind

RECORDER = os.path.dirname(recorder.__file__)

pytestmark = pytest.mark.usefixtures("one_thread")
sweeps = pytest.mark.parametrize(
    ("level", "moments"),
    [("layer", 8), *(pytest.param(level, 40, marks=pytest.mark.slow) for level in LEVELS)],
)


class Preempted(Exception):
    pass


def preempt(*_):
    raise Preempted


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, before)


def is_in_a_hook(frame):
    """Not in a callback of a dying object, from which Python lets no exception out."""
    while frame is not None and frame.f_code.co_name not in ("callback", "<lambda>", "remove"):
        if frame.f_code.co_name == "run_hook":
            return True
        frame = frame.f_back
    return False


class Striker:
    """Calls `strike` as the recorder's hooks call their nth function."""

    def __init__(self, moment=None, strike=None):
        self.moment, self.strike, self.calls = moment, strike, 0

    def look(self, frame, event, _):
        is_ours = frame.f_code.co_filename.startswith(RECORDER)
        may_be_dying = frame.f_code.co_flags & inspect.CO_GENERATOR
        if event == "call" and is_ours and not may_be_dying and is_in_a_hook(frame.f_back):
            self.calls += 1
            if self.calls == self.moment:
                self.strike()

    @contextmanager
    def armed(self):
        has_struck = self.moment is not None and self.calls >= self.moment
        gc.disable()  # or earlier tests' garbage would add calls, from which no exception gets out
        sys.setprofile(None if has_struck else self.look)
        try:
            yield
        finally:
            sys.setprofile(None)
            gc.enable()


def train_with_average(path, level, striker, before_average=lambda step: None):
    torch.manual_seed(0)
    model = mlp()
    average, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
    recording = recorder.record(path, {"model": model, "average": average}, level=level, force=True)
    with recording:
        for step, batch in enumerate(batches(4)):
            with striker.armed() if step in (1, 2) else nullcontext():
                update(model, optimizer, batch)
            before_average(step)
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(weight.data, 0.1)
    return [each.tolist() for each in itertools.chain(model.parameters(), average.parameters())]


def moments_of(path, level, count):
    for _ in range(2):  # the first run fills caches
        gc.collect()  # earlier tests' models would add calls that later runs never reach
        train_with_average(path, level, counter := Striker())
    return range(1, counter.calls - 20, max(counter.calls // count, 1))


@sweeps
def test_what_a_signal_handler_raises_reaches_the_script(tmp_path, handle, level, moments):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    handle(preempt)
    for moment in moments_of(whole, level, moments):
        striker = Striker(moment, lambda: signal.raise_signal(signal.SIGUSR1))
        with pytest.raises(Preempted):
            train_with_average(broken, level, striker)
        assert mode_stack() == [], moment
        rank = open_trace(broken).ranks[0]
        rank.verify()
        assert rank.damage == [], moment
        if len(rank.index):  # a signal in the hook that ends step 0 leaves no step to write
            assert rank.ending == Ending(EndKind.EXCEPTION, "Preempted"), moment
        assert summary_of(whole, broken).verdict == "inconclusive", moment


@sweeps
def test_a_bug_of_ours_leaves_training_as_it_was(tmp_path, capsys, level, moments):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    expected = train_with_average(whole, level, Striker())
    for moment in moments_of(whole, level, moments):
        assert train_with_average(broken, level, Striker(moment, lambda: 1 / 0)) == expected, moment
        assert mode_stack() == [], moment
        assert len(capsys.readouterr().err.splitlines()) <= 1, moment
        assert summary_of(whole, broken).verdict != "diverged", moment


def train_on_sensitive_ops():
    """A dispatch mode with no detours changes these bits."""
    torch.manual_seed(0)
    model, results = torch.nn.Linear(48, 48), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.randn(3, 48, 48):
        with torch.inference_mode():
            model(batch)
        results.append(torch.linalg.svdvals(batch))
        (model(batch).view(48, 1, 48) @ batch[None]).tanh().prod(1).sum().backward()
        optimizer.step()
    return [each.tolist() for each in (*results, *model.parameters())]


@pytest.mark.parametrize(
    "hook", [(Operands, "read_inputs"), (SlotReader, "read")], ids=["op", "any"]
)
def test_a_failure_at_kernel_level_leaves_no_mode_to_change_bits(
    tmp_path, monkeypatch, capsys, hook
):
    expected, works = train_on_sensitive_ops(), getattr(*hook)
    entry = getattr(torch.autograd, recorder.torch_compat.eager.ENGINE_ENTRY)
    for moment in range(0, 36, 1 if hook[0] is SlotReader else 2):
        calls = itertools.count(-moment)

        def fails_once(*args, calls=calls, **kwargs):
            return works(*args, **kwargs) if next(calls) else 1 / 0

        monkeypatch.setattr(*hook, fails_once)
        with recorder.record(tmp_path / "a", level="kernel", force=True):
            assert train_on_sensitive_ops() == expected, moment
            assert mode_stack() == [], moment
        assert getattr(torch.autograd, recorder.torch_compat.eager.ENGINE_ENTRY) is entry
        assert "recording stopped" in capsys.readouterr().err, moment


class Handlers:
    def method(self, number, frame):
        signal.signal(number, signal.SIG_DFL)
        raise Preempted

    @staticmethod
    def forgetful(number, frame):
        del number, frame
        raise Preempted


@pytest.mark.parametrize("handler", [Handlers().method, Handlers.forgetful])
def test_a_handler_is_known_without_its_arguments_or_its_place(tmp_path, handle, capsys, handler):
    handle(handler)
    with pytest.raises(Preempted):
        striker = Striker(500, lambda: signal.raise_signal(signal.SIGUSR1))
        train_with_average(tmp_path / "a", "layer", striker)
    assert "Preempted interrupted the recorder" in capsys.readouterr().err


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_run_that_breaks_off_before_its_average_has_not_diverged(tmp_path, level, error):
    def fail(step):
        if step == 2:
            raise error

    train_with_average(tmp_path / "whole", level, Striker())
    with pytest.raises(error):
        train_with_average(tmp_path / "broken", level, Striker(), fail)
    summary = summary_of(tmp_path / "whole", tmp_path / "broken")
    assert (summary.verdict, summary.compared.steps) == ("inconclusive", 2)


@pytest.mark.parametrize(("error", "steps"), [(KeyboardInterrupt, 0), (MemoryError, 1)])
def test_an_error_after_an_update_of_every_weight_leaves_its_step_whole(tmp_path, error, steps):
    model = mlp(unlike_any_other=torch.nn.PReLU())  # or one left in memory may pass for its average
    with pytest.raises(error), recorder.record(tmp_path / "a"):
        update(model, torch.optim.SGD(model.parameters()), batches()[0])
        raise error
    assert open_trace(tmp_path / "a").ranks[0].index["complete"].tolist() == [bool(steps)]
