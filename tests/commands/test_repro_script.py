"""The script that `tracetui repro` writes. An unseeded random op stands in for a race."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.commands.replayed import ONES, caught, tensor, write_replayed

RACE = """
import torch

torch.set_num_threads(2)
torch.manual_seed(0)
table = torch.nn.Parameter(torch.randn(16, 16))
optimizer = torch.optim.SGD([table], lr=0.01)
for step in range(12):
    optimizer.zero_grad()
    (table[torch.randint(16, (32768,))] * torch.randn(32768, 16)).sum().backward()
    optimizer.step()
"""


@pytest.fixture
def script(call, capfd, monkeypatch):
    """Write the script for an op, and load it into this process."""
    threads = torch.get_num_threads()
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    def script(op, arrays=(ONES,)):
        assert call("repro", write_replayed([op], arrays=arrays), "-o", "out").code == 0
        return runpy.run_path("out/repro.py")

    with torch.random.fork_rng(devices=[]):
        yield script
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def run(script, capfd, monkeypatch):
    def run(op, *options, arrays=(ONES,)):
        monkeypatch.setattr(sys, "argv", ["repro.py", "--runs", "5", *options])
        code = script(op, arrays)["main"]()
        out, err = capfd.readouterr()
        return code, (err or out).splitlines()[-1]

    return run


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1),
        np.arange(24, dtype=np.int16).reshape(4, 6)[:, ::2],
        np.broadcast_to(np.arange(3, dtype=np.float16), (4, 3)),
        np.lib.stride_tricks.sliding_window_view(np.arange(6), 3),
        np.array(True),
        np.array([1 + 2j], np.complex64),
        np.empty((0, 3), np.float32),
    ],
    ids=["permuted", "gaps", "expanded", "windows", "scalar", "complex", "empty"],
)
def test_an_input_has_its_values_and_strides(script, array):
    loaded = script(caught("aten.clone.default", [tensor(array)]), [array])
    (argument,) = json.loads(Path("out/repro.json").read_text())["args"]
    copy = loaded["fresh"](loaded["load"](argument, None))
    assert (copy.numpy().tobytes(), copy.shape) == (array.tobytes(), array.shape)
    assert list(copy.stride()) == argument["tensor"]["strides"]
    assert len(list(loaded["hashes"](copy))) == 1


EMPTY = {"empty": tensor(ONES)["tensor"]}
ZEROS = {"empty": {**EMPTY["empty"], "dtype": "int64"}}
HALF = {"dtype": {"torch": "bfloat16"}, "device": {"device": "cpu"}, "layout": {"torch": "strided"}}
STEADY = {
    "in place": caught("aten.add_.Tensor", [tensor(ONES), tensor(ONES)], alpha=2),
    "nan": caught("aten.mul.Scalar", [tensor(ONES), float("nan")]),
    "complex": caught("aten.mul.Scalar", [tensor(ONES), {"complex": [0.0, 1.0]}]),
    "constants": caught("aten._to_copy.default", [tensor(ONES)], **HALF),
    "list and out": caught("aten.cat.out", [[tensor(ONES)]], out=EMPTY),
    "number": caught("aten.equal.default", [tensor(ONES), tensor(ONES)]),
    "seeded": caught("aten.normal_.default", [EMPTY], seeded=True, generator=None),
    "scratch": caught("aten.native_dropout.default", [tensor(ONES), 0.5, True], scratch=[0, 1]),
}


@pytest.mark.parametrize("name", STEADY)
def test_a_steady_op_has_one_result(run, name):
    assert run(STEADY[name]) == (0, "1 distinct result in 5 runs")


def test_results_that_differ_are_counted(run):
    op = caught("aten.native_dropout.default", [tensor(ONES), 0.5, True], scratch=[0])
    assert run(op) == (1, "5 distinct results in 5 runs")


def test_a_mutated_argument_is_a_result(run):
    op = caught("aten.normal_.default", [tensor(ONES)], scratch=[0])
    assert run(op) == (1, "5 distinct results in 5 runs")


def test_device_moves_what_was_on_an_accelerator(run):
    on_gpu = {"tensor": {**tensor(ONES)["tensor"], "device": "cuda:99"}}
    assert run(caught("aten.sum.default", [on_gpu]), "--device", "cpu")[0] == 0


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (caught("aten.no_such_op.default", []), "no_such_op"),
        (caught("aten.sum.default", [tensor(ONES)], dtype={"torch": "load"}), "no dtype, layout"),
        (caught("aten.put_.default", [tensor(ONES), ZEROS, EMPTY]), "determinis"),
    ],
)
def test_an_error_is_not_mistaken_for_several_results(run, op, expected):
    code, line = run(op, "--deterministic")
    assert (code, line.startswith("repro.py: "), expected in line) == (2, True, True)


@pytest.mark.slow
def test_a_real_race_is_repeated_by_torch_alone(spawn, call):
    Path("train.py").write_text(RACE)
    recorded = spawn("record", "-o", "a", "--replay", "--", sys.executable, "train.py")
    assert recorded.code == 0
    if "0 ops disagreed" in recorded.err:
        pytest.skip("the race did not show on this machine")
    assert "1 op disagreed with itself" in recorded.err
    assert "aten.index_put" in call("repro", "a", "-o", "out").out

    def repeat(*options):
        command = [sys.executable, "-I", "out/repro.py", *options]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        return done.returncode, int(re.search(r"(\d+) distinct", done.stdout)[1])

    assert repeat("--deterministic", "--runs", "20") == (0, 1)
    code, count = repeat()
    assert code == (count > 1)
    if count == 1:
        pytest.skip("the race did not show again on this machine")
