import copy
import json
import random

import numpy as np
import pytest
import torch

from tests.training import summary_of

STEPS, RESUME_AT = 6, 3


def pytest_configure(config):
    config.addinivalue_line("markers", "wins(rule): the cause rule that must rank first")


@pytest.fixture(autouse=True)
def winners(request):
    """The rules that ranked first in this test, checked against its `wins` mark."""
    found = []
    yield found
    for mark in request.node.iter_markers("wins"):
        assert mark.args[0] in found


@pytest.fixture(autouse=True)
def global_state_put_back():
    states = random.getstate(), np.random.get_state()
    yield
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def explained(winners):
    """The cause of a summary, which must come with something to do."""

    def explain(summary):
        assert summary.verdict == "diverged"
        cause = summary.cause
        assert cause.evidence and cause.fix and cause.snippet
        assert cause.evidence == " ".join(each.text for each in cause.evidence_details if each.text)
        json.dumps([dict(each.data) for each in cause.evidence_details])
        winners.append(cause.rule)
        return cause

    return explain


@pytest.fixture
def cause_of(compared, explained):
    """Of `script(is_b)`, run as A and as B."""
    return lambda script, level="kernel", **options: explained(
        compared(lambda is_b, _: script(is_b), level, **options)
    )


@pytest.fixture(scope="module")
def pairs_by_test():
    return {}


@pytest.fixture
def recorded_once(recorded, pairs_by_test, request):
    """The traces of `script(is_b)`, shared by all the cases of a parametrized test."""

    def record(script, level="kernel"):
        test = request.node.originalname
        if test not in pairs_by_test:
            a = recorded(lambda _: script(False), level, "a")
            pairs_by_test[test] = a, recorded(lambda _: script(True), level, "b")
        return pairs_by_test[test]

    return record


@pytest.fixture
def resumed_traces(recorded):
    """Run `step(job, number)` whole, and resumed by `restore(new job, job at the checkpoint)`."""

    def record(build, step, restore, level="kernel"):
        def run(job, numbers):
            for number in numbers:
                step(job, number)
            return job

        def seeded_build():
            random.seed(0)
            np.random.seed(0)
            torch.manual_seed(0)
            return build()

        old = run(seeded_build(), range(RESUME_AT))
        saved = {
            name: copy.deepcopy(part.state_dict() if hasattr(part, "state_dict") else part)
            for name, part in vars(old).items()
            if not isinstance(part, torch.Generator)
        }
        saved["rng"] = torch.get_rng_state()
        del old

        def second_half(_):
            job = seeded_build()
            restore(job, saved)
            run(job, range(RESUME_AT, STEPS))

        a = recorded(lambda _: run(seeded_build(), range(STEPS)), level, "a")
        return a, recorded(second_half, level, "b")

    return record


@pytest.fixture
def cause_of_resume(resumed_traces, explained):
    return lambda *job, **level: explained(summary_of(*resumed_traces(*job, **level)))
