"""What a release recorded, and what was written against it, still works.

Each folder in `releases/` is named for a commit, and holds what `programs.py` and `interface.py`
wrote with that commit installed.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import tracetui
from tests.golden import programs
from tests.golden.interface import interface, run

HERE = Path(__file__).parent
PROGRAMS = [each.__name__ for each in (*programs.ALONE, *programs.ON_TWO_RANKS)]
every_program = pytest.mark.parametrize("program", PROGRAMS)
every_level = pytest.mark.parametrize("level", programs.LEVELS)


@pytest.fixture(scope="module", params=sorted((HERE / "releases").iterdir()), ids=lambda p: p.name)
def release(request):
    return request.param


class Rerun:
    """The programs, recorded by this checkout with `against=` the release's traces."""

    def __init__(self, release, folder):
        command = [sys.executable, "programs.py", folder, "--against", release]
        done = subprocess.run(command, cwd=HERE, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        self.folder, self.warnings = folder, done.stderr
        self.released = json.loads((release / "outcomes.json").read_text())
        self.outcomes = json.loads((folder / "outcomes.json").read_text())

    def require_same_run(self, program):
        """Judged on a run with no recorder, so no fault of ours can cause the skip."""
        for key in "torch", program:
            if self.outcomes.get(key) != self.released[key]:
                pytest.skip(f"the golden run needs torch {self.released['torch']} on x86 Linux")


@pytest.fixture(scope="module")
def rerun(release, tmp_path_factory):
    return Rerun(release, tmp_path_factory.mktemp("rerun"))


@every_program
@every_level
def test_its_traces_open_whole(release, program, level):
    trace = release / f"{program}-{level}.trace"
    code, printed = run("dump", trace)
    records = [line for line in map(json.loads, printed.splitlines()) if line["type"] == "record"]
    assert code == 0
    assert {each["step"] for each in records if each["complete"]} == set(range(programs.STEPS))


@every_program
@every_level
def test_a_new_recording_is_identical_to_its_trace_of_every_level(release, rerun, program, level):
    rerun.require_same_run(program)
    new = rerun.folder / f"{program}-{level}.trace"
    for golden in (release / f"{program}-{each}.trace" for each in programs.LEVELS):
        for pair, verify in ((golden, new), False), ((new, golden), True):
            summary = tracetui.compare(*pair, verify=verify)
            assert (summary["verdict"], summary["problems"]) == ("identical", []), pair
            assert summary["compared"]["steps"] == programs.STEPS


@every_program
@every_level
def test_against_its_trace_the_same_run_goes_to_its_end(rerun, program, level):
    rerun.require_same_run(program)
    assert rerun.outcomes[f"{program}-{level}"] == rerun.released[program]


@every_level
def test_against_its_trace_a_flipped_bit_stops_the_run(release, rerun, level):
    rerun.require_same_run("plain")
    assert rerun.outcomes[f"flipped-{level}"] == 1
    pair = release / f"plain-{level}.trace", rerun.folder / f"flipped-{level}.trace"
    summary = tracetui.compare(*pair)
    assert (summary["verdict"], summary["first"]["step"]) == ("diverged", 1)
    assert summary["compared"]["steps"] == 2


def test_only_the_flipped_runs_get_a_warning(rerun):
    for program in PROGRAMS:
        rerun.require_same_run(program)
    warnings = [line for line in rerun.warnings.splitlines() if line.startswith("tracetui")]
    assert len(warnings) == len(programs.LEVELS) and all("step 1" in each for each in warnings)


def as_far_as(released, current):
    """The current value without the keys that were added after the release."""
    if isinstance(released, dict) and isinstance(current, dict):
        return {key: as_far_as(released[key], current[key]) for key in released if key in current}
    if isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        return [as_far_as(*each) for each in zip(released, current, strict=True)]
    return current


def test_its_flags_names_exit_codes_and_fields_are_kept(release):
    released = json.loads((release / "interface.json").read_text())
    assert as_far_as(released, json.loads(json.dumps(interface()))) == released
