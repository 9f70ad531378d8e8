"""Name the cause from the evidence in the traces. The first rule that fits answers."""

from collections.abc import Callable

from tracetui.report.summary import Cause

from . import arguments, carried, data, memory, modes, passes, paths, races, rng, settings, starting
from . import python_values as outside
from .case import Case
from .closer import with_a_check
from .unknown import unknown

__all__ = ["Case", "name_cause"]

# What the origin itself shows comes before what was only seen near it.
_RULES: tuple[Callable[[Case], Cause | None], ...] = (
    starting.starting_state,
    memory.unrecorded_write,
    memory.unfilled,
    modes.train_or_eval,
    passes.extra_pass,
    rng.random_op,
    rng.random_module,
    carried.left_behind,
    modes.precision,
    data.batch,
    arguments.hyperparameters,
    arguments.stale_gradients,
    arguments.zeroed_gradients,
    data.ran_out,
    modes.frozen,
    modes.compiled,
    modes.attention_backend,
    modes.other_kernels,
    rng.random_choice,
    rng.python_or_numpy,
    outside.drawn_number,
    arguments.scalars,
    races.caught_by_replay,
    races.known_race,
    settings.other_layout,
    settings.changed_setting,
    paths.other_order,
    data.labels,
    outside.from_python,
    paths.other_code,
    paths.other_wiring,
    rng.unseen_draw,
)


def name_cause(case: Case) -> Cause:
    found = (rule(case) for rule in _RULES)
    cause = next((cause for cause in found if cause is not None), None)
    return unknown(case) if cause is None else with_a_check(case, cause)
