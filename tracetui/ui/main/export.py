"""The export keys: ask for a file name, and write there the summary or the selected subtree."""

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

from ..background.tasks import BackgroundTasks, UiTask
from ..tree.outline import Outline
from ..tree.rows import FoldedRow, NodeRow
from ..tree.run_rows import StepRow
from ..widgets.footer import Footer, Prompt

_SUFFIXES = ".md, .html, .txt or .json"


@dataclass(frozen=True)
class _ExportRequest:
    row: StepRow | NodeRow | FoldedRow | None  # under the cursor, if it can be exported
    is_subtree: bool = False
    name: str = "tracetui-summary.md"


class ExportPrompt:
    def __init__(self, outline: Outline, tasks: BackgroundTasks, footer: Footer) -> None:
        self._outline, self._tasks, self._footer = outline, tasks, footer

    def ask(self, *, subtree: bool) -> None:
        cursor = self._outline.cursor
        row = cursor if isinstance(cursor, StepRow | NodeRow | FoldedRow) else None
        if UiTask.EXPORT in self._tasks.running:
            return
        if not subtree:
            self._ask(_ExportRequest(row))
        elif row:
            self._ask(_ExportRequest(row, True, f"tracetui-step-{row.place.step}.md"))
        else:
            self._footer.say("Select a step, or a row in one, to export it.")

    def _ask(self, request: _ExportRequest, problem: str = "") -> None:
        what = request.row.label if request.row and request.is_subtree else "the summary"
        usual = Span(f"Export {what}. The suffix chooses the format: {_SUFFIXES}.", Tone.MUTED)
        keys = [("Enter", "write"), ("Esc", "cancel")]

        def accept(name: str) -> None:
            self._write(replace(request, name=name.strip()), force=False)

        remark = Span(problem, Tone.BAD) if problem else usual
        self._footer.ask(Prompt("File: ", accept, keys, remark, request.name))

    def _ask_to_overwrite(self, request: _ExportRequest) -> None:
        answers: dict[str, Callable[[], None]] = {
            "y": partial(self._write, request, force=True),
            "n": partial(self._ask, request),
        }
        keys = [("y", "overwrite"), ("n", "choose another name")]
        question = Span("That file exists. Overwrite it?", Tone.WARNING)
        self._footer.ask(Prompt("File: ", None, keys, question, request.name, answers))

    def _write(self, request: _ExportRequest, *, force: bool) -> None:
        path = Path(os.path.expanduser(request.name))
        try:
            format = export.format_for(request.name)
        except export.ExportError:
            self._ask(request, f"End the name in {_SUFFIXES}.")
            return
        # A stream would draw over the screen, and a pipe with no reader would never be done.
        if request.name == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            self._ask(request, "That is not a file. Type a file's name.")
            return
        if os.path.isfile(path) and peek_header(path):
            self._ask(request, "That file is a trace. Type another name.")
            return
        comparison = self._outline.trees.comparison

        def work(report: OnProgress) -> export.ExportError | None:
            report(f"Writing {request.name}", 0, 0)
            node = self._node(request.row) if request.row and request.is_subtree else None
            report(f"Writing {request.name}", 0, 0)  # the last chance to cancel
            try:
                export.write(
                    comparison.summary, path, format, force=force, comparison=comparison, node=node
                )
            except export.ExportError as error:
                return error
            return None

        def then(error: export.ExportError | None) -> None:
            if isinstance(error, export.FileInTheWayError):
                self._ask_to_overwrite(request)
            elif error:
                self._ask(request, str(error))
            else:
                self._footer.say("Wrote", Tone.GOOD, clean(str(path.absolute())))

        self._tasks.start(UiTask.EXPORT, work, then, same_frame=True)

    def _node(self, row: StepRow | NodeRow | FoldedRow) -> Node:
        """A row's subtree, with facts that say where it is."""
        rank, step, _ = row.place
        if isinstance(row, FoldedRow):
            node = Node(NodeKind.LAYER, row.label, row.status, tuple(row.nodes))
        else:
            node = row.node or self._outline.trees.decode(step, rank)
        path = " > ".join(each.label for each in row.lineage() if isinstance(each, NodeRow))
        several = len(self._outline.trees.comparison.ranks) > 1
        place = (("step", str(step)), ("rank", str(rank) * several), ("path", path))
        facts = (*(fact for fact in place if fact[1]), *node.facts)
        return Node(node.kind, node.label, node.status, node.children, facts, node.rows)
