"""The recorded pairs are what their README says, and every fault of the script does something."""

import json
import runpy
import subprocess
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[2] / "samples"
PAIRS = runpy.run_path(str(SAMPLES / "record_pairs.py"))["PAIRS"]
ORIGINS = {
    "bit-flip": ("forward", "blocks.1.attn"),
    "healed": ("forward", "blocks.0.mlp"),
    "rng": ("forward", "blocks.0.drop"),
    "lr": ("optimizer", ""),
    "batch": ("data", ""),
}

RUN_EVERY_FAULT = """
import runpy, sys
script = runpy.run_path(sys.argv[1])
for fault in script["FAULTS"]:
    sys.argv[1:] = ["--fault", fault, "--steps", "4"]
    script["main"]()
"""


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_parts_where_its_fault_is(call, pair, name):
    summary = json.loads(call(*pair(name), "--format", "json", "--verify").out)
    assert summary["compared"]["level"] == PAIRS[name][0]
    if name == "identical":
        assert summary["verdict"] == "identical"
        return
    first, (phase, module) = summary["first"], ORIGINS[name]
    assert (first["step"], first["phase"], first["healed"]) == (3, phase, name == "healed")
    assert (first["module"] or "").startswith(module)


def test_every_fault_changes_the_weights_except_the_one_that_heals(python):
    Path("every_fault.py").write_text(RUN_EVERY_FAULT)
    command = [python, "every_fault.py", SAMPLES / "train_gpt.py"]
    lines = subprocess.check_output(command, text=True).splitlines()
    none, flipped, healed, *others = [line for line in lines if line.startswith("weights")]
    assert healed == none
    assert len({none, flipped, *others}) == 5
