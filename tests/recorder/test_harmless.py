"""The recorder leaves the process as it found it, and its own failures to itself."""

import ast
import copy
import gc
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import recorder
from recorder import lifecycle
from recorder.tensors import reader
from recorder.torch_compat import eager as private
from recorder.torch_compat import loaders
from tests.training import LEVELS, mlp, steps_in, summary_of, train
from tracetui.job.traces import open_trace
from tracetui.trace.errors import TraceExists
from tracetui.trace.metadata import EndKind

levels = pytest.mark.parametrize("level", LEVELS)


def hooked_names():
    return (
        nn.Module.__call__,
        loaders.LoaderIterator.__next__,
        getattr(torch.autograd, private.ENGINE_ENTRY),
        torch.amp.GradScaler.step,
        len(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks),
        private.mode_stack(),
    )


def test_importing_it_does_not_even_import_torch():
    code = "import sys, recorder; print({'torch', 'textual'} & {*sys.modules})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "set()\n"


def test_no_file_assigns_to_the_session_the_loop_state_or_the_steps():
    shared = {"session", "loop", "steps"}
    assignments = [
        f"{path.name}: {ast.unparse(node)}"
        for path in Path(recorder.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value).rpartition(".")[2].lstrip("_") in shared
    ]
    assert assignments == []


@levels
def test_every_hook_is_gone_afterwards(recorded, level):
    before, during = hooked_names(), []
    recorded(lambda _: (train(), during.append(hooked_names())), level)
    assert during != [before]
    assert hooked_names() == before


@levels
def test_models_still_copy_pickle_and_resize(recorded, level):
    def script(_):
        model = train(steps=2)
        assert pickle.loads(pickle.dumps(model)).state_dict().keys() == model.state_dict().keys()
        train(copy.deepcopy(model), steps=1)
        model.fc1.weight.untyped_storage().resize_(0)  # as sharded training does

    assert len(steps_in(recorded(script, level))) >= 2


@levels
def test_no_tensor_or_record_is_kept_alive(recorded, level):
    def script(run):
        model, seen, counts = mlp(), [], []
        model.act.register_forward_hook(lambda *args: seen.append(weakref.ref(args[2])))

        def count_entries(step):
            if step in (10, 40):
                counts.append(sum(type(each).__name__ == "OpenSlot" for each in gc.get_objects()))

        train(model, steps=41, before_step=count_entries)
        assert not any(reference() is not None for reference in seen)
        assert counts[1] <= counts[0]
        weight = weakref.ref(model.fc1.weight)
        del model
        assert weight() is None

    train(steps=1)  # the first optimizer imports Dynamo, which leaves cycles of its own
    gc.disable()  # a cycle would free GPU memory too late
    try:
        recorded(script, level)
    finally:
        gc.enable()


@levels
def test_a_bug_of_ours_warns_once_and_training_goes_on(tmp_path, monkeypatch, capsys, level):
    torch.manual_seed(0)
    expected = train().fc1.weight

    def break_recorder(step):
        if step == 3:
            monkeypatch.setattr(reader, "read_dense", lambda *_: 1 / 0)

    torch.manual_seed(0)
    with recorder.record(tmp_path / "a", level=level) as run:
        model = train(before_step=break_recorder)
        run.mark("after", 1)
        run.step()
    assert torch.equal(model.fc1.weight, expected)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "training goes on" in warning and "ZeroDivisionError" in warning
    assert open_trace(tmp_path / "a").ranks[0].ending.kind is EndKind.RECORDER_FAILED
    assert summary_of(tmp_path / "a", tmp_path / "a").verdict == "inconclusive"


def test_an_existing_trace_is_refused_before_the_block_starts(recorded):
    path = recorded(lambda _: train())
    before, hooks = path.read_bytes(), hooked_names()
    with pytest.raises(TraceExists, match="force"), recorder.record(path):
        pytest.fail("the block ran")
    assert (path.read_bytes(), hooked_names()) == (before, hooks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "op"}, "level must be"),
        ({"steps": "5:5"}, "holds no step"),
        ({"steps": (-1, 3)}, "not a range"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"first_step": "3"}, "first_step must be"),
        ({"model": "GPT"}, "model must be a Module"),
        ({"optimizer": [3]}, "optimizer must be an optimizer"),
    ],
)
def test_bad_arguments_are_named_and_write_nothing(tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):  # noqa: SIM117
        with recorder.record(tmp_path / "a", **options):
            pass
    assert not list(tmp_path.iterdir())


def test_a_second_recording_inside_the_first_is_refused(recorded, tmp_path):
    def script(_):
        with pytest.raises(RuntimeError, match="already"), recorder.record(tmp_path / "b"):
            pass
        train()

    assert len(steps_in(recorded(script))) == 6


@pytest.mark.parametrize(("version", "warns"), [("2.5.1", True), ("2.6.0a0+nv24.12", False)])
def test_an_old_torch_gets_a_warning(recorded, monkeypatch, capsys, version, warns):
    monkeypatch.setattr(lifecycle.torch, "__version__", type(torch.__version__)(version))
    recorded(lambda _: train())
    assert ("older than 2.6" in capsys.readouterr().err) == warns


def test_a_tensor_that_cannot_be_read_rules_out_identical(compared):
    class Opaque(torch.Tensor):
        def __new__(cls):
            return torch.Tensor._make_wrapper_subclass(cls, (2,))

        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            return NotImplemented

    summary = compared(lambda _, run: train(before_step=lambda _: run.mark("odd", Opaque())))
    assert summary.verdict == "inconclusive"
    assert "Opaque" in summary.headline
