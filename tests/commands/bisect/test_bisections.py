"""Whole bisections of a real training script."""

import json

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("programs_on_path")]

MODEL = """\
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        hidden = torch.tanh(self.up(x))
        hidden = hidden / 3
        return x + self.down(hidden)
"""
TRAIN = """\
import torch
from model import Block

RATE = 0.1
torch.manual_seed(int(open("seed.txt").read()))
model = torch.nn.Sequential(Block(), Block())
optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
for step in range(6):
    loss = (model(torch.randn(8, 16)) - torch.randn(8, 16)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("done")
"""
RANKS = """\
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)
loader = torch.utils.data.DataLoader(torch.randn(24, 16), 8, num_workers=1)
"""
ROUNDED = MODEL.replace("hidden / 3", "hidden * 0.1 / 0.3")
BROKEN = "import a_module_that_is_missing\n"


@pytest.fixture
def start(project):
    project.write({"seed.txt": "0"})  # untracked
    return project.commit("Start", {"model.py": MODEL, "train.py": TRAIN})


@pytest.fixture
def bisect(call, project, tmp_path):
    def bisect(good, *options, launcher=()):
        folder, before = tmp_path / f"out-{len(list(tmp_path.iterdir()))}", project.state()
        where = "-o", folder, "--export", folder / "s.json"
        command = "python", *launcher, "train.py"
        outcome = call("bisect", good, "HEAD", *where, *options, "--", *command)
        assert outcome.code != 2, outcome.err
        assert project.state() == before
        outcome.summary = json.loads((folder / "s.json").read_text())
        outcome.found, outcome.words = outcome.summary["bisect"], " ".join(outcome.out.split())
        outcome.added = [
            (line["file"], line["line"], line["relation"])
            for line in outcome.found["lines"]
            if line["change"] == "added"
        ]
        return outcome

    return bisect


def test_of_30_commits_it_names_the_rounding_and_under_equivalent_the_bug(project, start, bisect):
    changes = {
        9: {"model.py": ROUNDED, "train.py": TRAIN.replace("done", "finished")},
        15: {"model.py": BROKEN},  # the middle one, which is tried first
        16: {"model.py": ROUNDED},
        22: {"model.py": ROUNDED.replace("x + self", "x - self")},
    }
    hashes = [start]
    hashes += [
        project.commit(f"Change {n}", changes.get(n, {"NEWS": f"{n}"})) for n in range(1, 31)
    ]

    bitwise = bisect(start)
    assert (bitwise.code, bitwise.summary["commit"]) == (1, hashes[9])
    assert bitwise.found["skipped"] == [hashes[15]]
    assert bitwise.summary["first"]["source"] == "model.py:12"
    assert bitwise.added == [("model.py", 12, "origin")]
    assert hashes[9] in bitwise.out and "+ model.py:12 hidden = hidden * 0.1" in bitwise.words
    assert "1 step in" in bitwise.err and "stopped where it differs" in bitwise.err

    beyond = bisect(start, "--guarantee", "equivalent")
    assert (beyond.code, beyond.summary["commit"]) == (1, hashes[22])
    assert "equivalent" in [trial["verdict"] for trial in beyond.found["trials"]]
    assert (beyond.summary["first"]["module"], beyond.added) == ("0", [("model.py", 13, "ran")])


def test_under_torchrun_with_a_loaders_workers(project, start, bisect, tmp_path):
    train = TRAIN.replace("optimizer =", RANKS + "optimizer =")
    train = train.replace("step in range(6)", "x in loader").replace("torch.randn(8, 16)", "x")
    good = project.commit("Use two ranks", {"train.py": train})
    rounded = project.commit("Round", {"model.py": ROUNDED})
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    outcome = bisect(good, launcher=[*torchrun.split(), f"--log-dir={tmp_path}/logs"])
    assert (outcome.code, outcome.summary["commit"]) == (1, rounded)
    assert outcome.summary["compared"]["ranks"] == 2
    assert outcome.added == [("model.py", 12, "origin")]


def test_a_skipped_commit_beside_the_change_leaves_several_candidates(project, start, bisect):
    hashes = [project.commit(name, {"model.py": name}) for name in (BROKEN, ROUNDED)]
    outcome = bisect(start)
    assert (outcome.code, outcome.summary["commit"]) == (3, None)
    assert outcome.found["candidates"] == hashes and "one of these 2 commits" in outcome.words


def test_no_commit_is_blamed_unless_good_repeats_and_bad_differs(project, start, bisect):
    project.commit("Tidy", {"NEWS": ""})
    same = bisect(start, "--max-steps", "2")
    assert (same.code, same.summary["commit"], same.found["outcome"]) == (0, None, "no-change")
    assert same.summary["compared"]["steps"] == 2

    unseeded = project.commit("Unseed", {"train.py": TRAIN.replace("torch.manual_seed", "")})
    project.commit("Round", {"model.py": ROUNDED})
    loose = bisect(unseeded)
    assert (loose.code, loose.summary["commit"]) == (3, None)
    assert loose.found["outcome"] == "good-does-not-repeat"


def test_a_branch_is_not_blamed_for_lacking_what_came_before_good(project, start, bisect):
    good = project.commit("Round", {"model.py": ROUNDED})
    project.git("checkout", "-q", "-b", "side", start)
    project.commit("Tidy", {"NEWS": ""})
    faster = project.commit("Learn faster", {"train.py": TRAIN.replace("0.1", "0.2")})
    project.git("checkout", "-q", "main")
    project.git("merge", "-q", "--no-edit", "side")
    outcome = bisect(good)
    assert (outcome.summary["commit"], outcome.added) == (faster, [("train.py", 4, "name")])
    assert "A guess from names" in outcome.words


def test_a_long_training_is_cut_short_once_bad_has_differed(project, start, call, tmp_path):
    good = project.commit("Train longer", {"train.py": TRAIN.replace("range(6)", "range(103)")})
    project.commit("Tidy", {"NEWS": ""})
    rounded = project.commit("Round <b>off</b>", {"model.py": ROUNDED})
    page = tmp_path / "found.html"
    outcome = call("bisect", good, "HEAD", "--export", page, "--", "python", "train.py")
    assert outcome.code == 1 and "103 steps in" in outcome.err and "100 steps in" in outcome.err
    assert rounded in page.read_text() and "Round &lt;b&gt;off" in page.read_text()
