"""The export keys: ask for a file name, and write there the summary or the selected subtree."""

import os
from functools import partial
from pathlib import Path

from tracetui.job.files import peek_header
from tracetui.report import export
from tracetui.report.lines import Span, Tone
from tracetui.report.summary import Node
from tracetui.report.views.following import OnProgress
from tracetui.trace.text import clean

from ..background.tasks import BackgroundTasks, UiTask
from ..tree.outline import Outline
from ..tree.rows import NodeRow, StepRow, TreeCache, TreeRow
from ..widgets.footer import Footer, Prompt

_SUFFIXES = ".md, .html, .txt or .json"


class ExportPrompt:
    def __init__(self, outline: Outline, tasks: BackgroundTasks, footer: Footer) -> None:
        self._outline, self._tasks, self._footer = outline, tasks, footer

    def ask(self, *, subtree: bool) -> None:
        row = self._outline.cursor
        if UiTask.EXPORT in self._tasks.running:
            return
        if not subtree:
            self._ask(None, "tracetui-summary.md")
        elif row and (row.node or isinstance(row, StepRow)):
            self._ask(row, f"tracetui-step-{row.place.step}.md")
        else:
            self._footer.say("Select a step, or a row in one, to export it.")

    def _ask(self, row: TreeRow | None, name: str, problem: str = "") -> None:
        """Ask where to write a row's subtree or, with no row, the summary."""
        what = row.label if row else "the summary"
        usual = Span(f"Export {what}. The suffix chooses the format: {_SUFFIXES}.", Tone.MUTED)
        remark = Span(problem, Tone.BAD) if problem else usual
        keys = [("Enter", "write"), ("Esc", "cancel")]
        self._footer.ask(Prompt("File: ", partial(self._write, row), keys, remark, name))

    def _write(self, row: TreeRow | None, typed: str, force: bool = False) -> None:
        name = typed.strip()
        path = Path(os.path.expanduser(name))
        try:
            format = export.format_for(name)
        except export.ExportError:
            self._ask(row, name, f"End the name in {_SUFFIXES}.")
            return
        # A stream would draw over the screen, and a pipe with no reader would never be done.
        if name == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            self._ask(row, name, "That is not a file. Type a file's name.")
            return
        if os.path.isfile(path) and peek_header(path):
            self._ask(row, name, "That file is a trace. Type another name.")
            return
        comparison, trees = self._outline.comparison, self._outline.root.trees
        write = partial(export.write, comparison.summary, path, format, comparison=comparison)

        def work(report: OnProgress) -> export.ExportError | None:
            report(f"Writing {name}", 0, 0)
            node = _subtree(row, trees) if row else None
            report(f"Writing {name}", 0, 0)  # the last chance to cancel
            try:
                write(force=force, node=node)
            except export.ExportError as error:
                return error
            return None

        def then(error: export.ExportError | None) -> None:
            if isinstance(error, export.FileInTheWayError):
                overwrite = partial(self._write, row, name, force=True)
                answers = {"y": overwrite, "n": partial(self._ask, row, name)}
                keys = [("y", "overwrite"), ("n", "choose another name")]
                question = Span("That file exists. Overwrite it?", Tone.WARNING)
                self._footer.ask(Prompt("File: ", None, keys, question, name, answers))
            elif error:
                self._ask(row, name, str(error))
            else:
                self._footer.say("Wrote", Tone.GOOD, clean(str(path.absolute())))

        self._tasks.start(UiTask.EXPORT, work, then)


def _subtree(row: TreeRow, trees: TreeCache) -> Node:
    """A row's subtree, with facts that say where it is."""
    rank, step, _ = row.place
    node = row.node or trees.decode(step, rank)
    path = " > ".join(each.label for each in row.lineage() if isinstance(each, NodeRow))
    several = len(trees.comparison.ranks) > 1
    place = (("step", str(step)), ("rank", str(rank) * several), ("path", path))
    facts = (*(fact for fact in place if fact[1]), *node.facts)
    return Node(node.kind, node.label, node.status, node.children, facts, node.rows)
