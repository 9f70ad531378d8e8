"""One class of options gives the flags, the keywords, what the command is handed and the header."""

import json

import pytest

from tracetui.trace.metadata import Guarantee
from tracetui.trace.options import OPTIONS, OptionConflict, RecordingOptions
from tracetui.trace.records import Level

EVERY_OPTION = {
    "level": "kernel",
    "steps": "4:",
    "only": "a*",
    "ranks": "0-1",
    "keep": ["b", "c"],
    "first_step": 0,
    "max_steps": 9,
    "against": "golden",
    "ignore": "ema",
    "run_id": 7,
    "step_on": "update",
    "every": 20,
    **dict.fromkeys(["stats", "replay", "stop_on_divergence", "deterministic", "force"], True),
    "guarantee": "resume",
}
JITTER = {"sketch": True, "jitter": True, "jitter_seed": 0}  # which goes with no comparison of bits


def checked(job_id=None, **given):
    return RecordingOptions.checked("a", given, job_id)


@pytest.mark.parametrize("given", [{}, EVERY_OPTION, JITTER, {"jitter": True}])
def test_the_command_is_handed_the_very_same_options(given):
    assert EVERY_OPTION.keys() | JITTER.keys() == OPTIONS.keys()
    options = checked(**given)
    handed = json.loads(json.dumps(options.to_json()))
    assert RecordingOptions.checked(handed.pop("path"), handed, "another job") == options


def test_the_header_says_what_its_rank_records():
    chosen, other = (checked(**EVERY_OPTION).header(rank, 4, started=1.0) for rank in (1, 2))
    assert (chosen.level, chosen.steps, chosen.only) == (Level.KERNEL, (4, None), ("a*",))
    assert (other.level, other.steps, other.keep, other.replay) == (Level.STEP, None, (), False)
    assert (other.run_id, other.first_step, other.guarantee) == ("7", 0, Guarantee.RESUME)


def test_the_run_id_is_the_users_or_the_jobs_or_else_made_up():
    named, scheduled, alone = checked("job", run_id="mine"), checked("job"), checked()
    assert (named.run_id, scheduled.run_id) == ("mine", "job")
    assert [each.id_is_local for each in (named, scheduled, alone)] == [False, False, True]
    assert alone.run_id != checked().run_id


def test_ignore_needs_a_trace_to_compare_with():
    with pytest.raises(OptionConflict, match="ignore needs a trace to compare with") as raised:
        checked(ignore="ema")
    assert raised.value.as_flags == "--ignore needs --against TRACE"
