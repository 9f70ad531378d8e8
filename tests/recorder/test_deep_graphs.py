"""A graph that the recorder has walked is freed without overflowing the C stack."""

import subprocess

SCRIPT = """
import threading, torch, recorder

def train():
    weight = torch.nn.Parameter(torch.ones(2))
    with recorder.record("a.trace"):
        optimizer, value = torch.optim.SGD([weight], lr=0.1), weight
        for at in range(12_000):
            value = value + 1
            if at == 6_000:
                kept = value
        value.sum().backward()
        optimizer.step()
        del value
    del kept
    print("freed")

threading.stack_size(256 * 1024)  # so that a short graph is deep enough
threading.Thread(target=train).start()
"""


def test_a_deep_graph_is_freed_in_any_order(python, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run([python, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "freed\n"), done.stderr
