"""The navigator's keys. The help is built from these, and the footer offers the main ones."""

from textual.binding import Binding, BindingType

from tracetui.report.comparison import Comparison

JUMPS: list[BindingType] = [
    Binding("]", "divergence(True)", "the next divergence, in this step or a later one"),
    Binding("[", "divergence(False)", "the previous divergence"),
    Binding("}", "differing_step(True)", "the next step that differs"),
    Binding("{", "differing_step(False)", "the previous step that differs"),
    Binding("o,5", "origin", "the origin"),
    Binding("i", "producer(False)", "what produced the row's input, a differing one first"),
    Binding("I", "producer(True)", "the same, for an input that you choose"),
    Binding("backspace,ctrl+o", "back", "back to where the last jump started"),
    Binding(":", "ask_for_step", "a step, by its number"),
    Binding("r", "next_rank", "the same step on the next rank"),
    Binding("/", "search", "search all steps for a name, a file:line or a digest"),
    Binding("n", "match(True)", "the next match"),
    Binding("N", "match(False)", "the previous match"),
]
VIEWS: list[BindingType] = [
    Binding("1", "checkpoints", "the five checkpoints, and what to do next"),
    Binding("f,2", "fingerprint", "the fingerprint: the settings that differ"),
    Binding("t,3", "timeline", "the timeline and the losses, on the whole screen"),
    Binding("m,4", "layer_map", "the map of layers by steps"),
    Binding("R", "rank_map", "the map of ranks"),
    Binding("s", "summary", "the whole summary: coverage, problems, notes"),
    Binding("d", "only_differences", "only the differences, or all rows again"),
    Binding("tab", "turn_focus(1)", "to the pane, to the timeline, and back to the tree"),
    Binding("shift+tab", "turn_focus(-1)"),
    Binding("z", "zoom", "give the tree or the pane all the room, and back"),
]
OTHERS: list[BindingType] = [
    Binding("e", "export(False)", "export the summary to a file"),
    Binding("E", "export(True)", "export the selected row and all under it"),
    Binding("escape", "cancel", "cancel a search or other work"),
    Binding("?", "help", "this help"),
    Binding("q", "app.quit", "quit"),
]


def main_keys(comparison: Comparison) -> list[tuple[str, str]]:
    """The most useful first, since a narrow footer drops them from the right."""
    diverged = comparison.summary.first is not None
    offered = (
        ("] [", "divergence", diverged),
        ("o", "origin", diverged),
        ("Enter", "open", not diverged),
        ("1-5", "checkpoints", True),
        ("/", "search", True),
        ("e", "export", True),
        ("R", "ranks", len(comparison.ranks) > 1),
        ("s", "summary", True),
        ("i", "input", True),
        ("} {", "step", diverged),
        (":", "go to", True),
        ("d", "differences", diverged),
        ("t", "timeline", True),
        ("m", "layers", True),
        ("Tab", "pane", True),
        ("z", "zoom", True),
        ("?", "help", True),
        ("q", "quit", True),
    )
    return [(key, action) for key, action, shown in offered if shown]
