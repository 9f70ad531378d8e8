"""Where steps end, decided from the order of events alone."""

import pytest

from recorder.core.step_detector import StepAction, StepDetector, StepState

# Optimizers A and B hold one parameter each, and Z holds A's.
PARAMETERS = {"A": {1}, "B": {2}, "Z": {1}}
MARKS = {StepAction.END: ".", StepAction.COMMIT: "|"}


class Optimizer:
    pass


def play(events, trainable):
    """The detector after the events, and the events with `.` for END and `|` for COMMIT."""
    detector = StepDetector(lambda: trainable)
    optimizers = {name: Optimizer() for name in PARAMETERS}
    others = {
        "batch": detector.batch_begins,
        "pass": detector.pass_begins,
        "manual": detector.end_manually,
        "exit": detector.commit,
        "raise": lambda: detector.run_failed(lambda updated: False),
        "raise-with-average": lambda: detector.run_failed(lambda updated: True),
    }
    played = []
    for event in events.split():
        actions = ()
        if event in others:
            actions = others[event]()
        elif event.startswith("free-"):
            del optimizers[event[-1]]
        else:
            name = event[-1]
            actions = detector.update_begins(optimizers[name], PARAMETERS[name])
            if not event.startswith("failed-"):
                detector.update_ended(optimizers[name], PARAMETERS[name])
        played.append("".join(MARKS[action] for action in actions) + event)
    return detector, " ".join(played)


LOOPS = {
    "a loader": ({1}, "batch pass A .|batch pass A .|exit"),
    "no loader, where only the first step waits": ({1}, "pass A .pass |A .|pass A .|exit"),
    "accumulation": ({1}, "batch pass batch pass A .|batch pass batch pass A .|exit"),
    "gradients by hand": ({1}, "A .|A .|A .|exit"),
    "no update": ({1}, "batch pass batch pass exit"),
    "evaluation after the last update": ({1}, "batch pass A .pass pass |exit"),
    "two optimizers in a row": ({1, 2}, "pass A B .pass |A B .|pass"),
    "a GAN": ({1, 2}, "batch pass A .pass B .|batch pass A .pass B .|batch"),
    "a GAN with no loader": ({1, 2}, "pass A .pass B .pass |A .pass B .|pass"),
    "a generator that rests": ({1, 2}, "pass A .pass |A .pass B .|pass A .pass |batch"),
    "a replaced optimizer": ({1, 2}, "pass A .pass |Z"),
    "two optimizers of one parameter": ({1}, "pass A Z .|batch"),
    "an optimizer that was freed": ({1, 2}, "pass A .pass free-A |B"),
    "an update that raised": ({1}, "batch pass failed-A batch pass A .|batch"),
    "manual steps": ({1}, "pass A .|manual pass A batch pass A .|manual exit"),
    "a manual step after a tentative end": ({1}, "pass A .pass .|manual"),
    "a failure before the update": ({1}, "batch pass raise"),
    "a failure after the update": ({1}, "batch pass A .|raise"),
    "a failure before an average moves": ({1}, "batch pass A raise-with-average"),
    "a failure between two updates": ({1, 2}, "batch pass A .raise"),
    "a failure in the next pass": ({1}, "pass A .pass |raise-with-average"),
    "a failure in a GAN's second pass": ({1, 2}, "pass A .pass raise"),
}


@pytest.mark.parametrize(("trainable", "expected"), LOOPS.values(), ids=LOOPS)
def test_steps_end_where_the_table_says(trainable, expected):
    events = expected.replace(".", "").replace("|", "")
    assert play(events, trainable)[1] == expected


@pytest.mark.parametrize(
    ("events", "state"),
    [
        ("pass", StepState.OPEN),
        ("pass A", StepState.UPDATED),
        ("pass A pass", StepState.TENTATIVELY_ENDED),
        ("pass A pass failed-B", StepState.OPEN),
        ("pass A batch", StepState.OPEN),
        ("manual pass A", StepState.OPEN),
    ],
)
def test_the_state_after_some_events(events, state):
    assert play(events, {1, 2})[0].state is state
