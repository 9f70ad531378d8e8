"""`e`: ask for a file name, and write there the summary or the selected subtree."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tracetui.job.names import peek_header
from tracetui.report import export
from tracetui.report.lines import Span, Tone
from tracetui.report.summary import Node, NodeKind
from tracetui.report.views.following import OnProgress
from tracetui.trace.text import clean

from .footer import Footer
from .prompt import Prompt
from .tasks import Task, Tasks
from .tree.outline import Outline
from .tree.run_rows import Step
from .tree.step_rows import Fold, Part

_SUFFIXES = ".md, .html, .txt or .json"


@dataclass(frozen=True)
class _Order:
    row: Step | Part | Fold | None  # under the cursor, if it can be exported
    is_subtree: bool = False
    name: str = "tracetui-summary.md"


class Exporter:
    def __init__(self, outline: Outline, tasks: Tasks, footer: Footer) -> None:
        self._outline, self._tasks, self._footer = outline, tasks, footer

    def ask(self, *, subtree: bool) -> None:
        cursor = self._outline.cursor
        row = cursor if isinstance(cursor, Step | Part | Fold) else None
        if Task.EXPORT in self._tasks:
            return
        if not subtree:
            self._ask(_Order(row))
        elif row:
            self._ask(_Order(row, True, f"tracetui-step-{row.place.step}.md"))
        else:
            self._footer.say("Select a step, or a row in one, to export it.")

    def _ask(self, order: _Order, problem: str = "") -> None:
        what = order.row.label if order.row and order.is_subtree else "the summary"
        usual = Span(f"Export {what}. The suffix chooses the format: {_SUFFIXES}.", Tone.MUTED)
        keys = [("Enter", "write"), ("Esc", "cancel")]

        def accept(name: str) -> None:
            self._write(replace(order, name=name.strip()), force=False)

        remark = Span(problem, Tone.BAD) if problem else usual
        self._footer.ask(Prompt("File: ", accept, keys, remark, order.name))

    def _ask_to_overwrite(self, order: _Order) -> None:
        answers: dict[str, Callable[[], None]] = {
            "y": partial(self._write, order, force=True),
            "n": partial(self._ask, order),
        }
        keys = [("y", "overwrite"), ("n", "choose another name")]
        question = Span("That file exists. Overwrite it?", Tone.WARNING)
        self._footer.ask(Prompt("File: ", None, keys, question, order.name, answers))

    def _write(self, order: _Order, *, force: bool) -> None:
        path = Path(os.path.expanduser(order.name))
        try:
            format = export.format_for(order.name)
        except export.ExportError:
            self._ask(order, f"End the name in {_SUFFIXES}.")
            return
        # A stream would draw over the screen, and a pipe with no reader would never be done.
        if order.name == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            self._ask(order, "That is not a file. Type a file's name.")
            return
        if os.path.isfile(path) and peek_header(path):
            self._ask(order, "That file is a trace. Type another name.")
            return
        comparison = self._outline.trees.comparison

        def work(report: OnProgress) -> export.ExportError | None:
            report(f"Writing {order.name}", 0, 0)
            node = self._node(order.row) if order.row and order.is_subtree else None
            report(f"Writing {order.name}", 0, 0)
            try:
                export.write(
                    comparison.summary, path, format, force=force, comparison=comparison, node=node
                )
            except export.ExportError as error:
                return error
            return None

        def then(error: export.ExportError | None) -> None:
            if isinstance(error, export.FileInTheWayError):
                self._ask_to_overwrite(order)
            elif error:
                self._ask(order, str(error))
            else:
                self._footer.say("Wrote", Tone.GOOD, clean(str(path.absolute())))

        self._tasks.start(Task.EXPORT, work, then)

    def _node(self, row: Step | Part | Fold) -> Node:
        """With facts that say where it lies."""
        rank, step, _ = row.place
        if isinstance(row, Fold):
            node = Node(NodeKind.LAYER, row.label, row.status, tuple(row.nodes))
        else:
            node = row.node or self._outline.trees.decode(step, rank)
        path = " > ".join(each.label for each in row.lineage() if isinstance(each, Part))
        several = len(self._outline.trees.comparison.ranks) > 1
        place = (("step", str(step)), ("rank", str(rank) * several), ("path", path))
        facts = (*(fact for fact in place if fact[1]), *node.facts)
        return Node(node.kind, node.label, node.status, node.children, facts, node.rows)
