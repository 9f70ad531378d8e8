"""Each screen as plain text, at both sizes.

After a change that is meant, renew them and read the diff:
    RENEW_SNAPSHOTS=1 pytest tests/ui/test_snapshots.py
"""

import os
import time
from dataclasses import replace
from pathlib import Path

from tracetui.commands.opening import Request
from tracetui.diagnose.result import CauseKind, Confidence, Relevance
from tracetui.report.summary import Cause, SettingRow

SNAPSHOTS = Path(__file__).with_name("snapshots")
SETTING = SettingRow("torch.num_threads", 1, 2, Relevance.CHANGES_BITS, "Why it matters.")
CAUSE = Cause(CauseKind.CONFIG, Confidence.LIKELY, "The evidence.", "The fix.", "the_snippet()")
SCREENS = {
    "origin": [],
    "downstream": [*"]]]]"],
    "search": [*"o/relu"],
    "export": ["escape", "e"],
    "checkpoints": ["escape", "1"],
    "fingerprint": [*"qf"],
    "timeline": [*"qt"],
    "layers": [*"qm"],
    "summary": [*"qs"],
    "help": [*"q?"],
}


def with_fixed_sentences(paths):
    """So that a snapshot fails for the UI's own changes, and not for a reworded finding."""

    def feed(report):
        for update in Request(list(map(str, paths))).once(report):
            summary = update.comparison.summary
            update.comparison.summary = replace(
                summary,
                headline="The verdict, in one sentence.",
                first=replace(summary.first, explanation="What was equal, and what was not."),
                cause=CAUSE,
                fingerprint=(SETTING,),
                compared=replace(summary.compared, description="What was covered."),
                notes=(),
                ranks=tuple(replace(row, text="What they show.") for row in summary.ranks),
                spread=summary.spread and "What that suggests.",
            )
            yield update

    return feed


def check(user, name):
    path = SNAPSHOTS / f"{name}-{user.app.size.width}x{user.app.size.height}.txt"
    if os.environ.get("RENEW_SNAPSHOTS"):
        path.write_text(user.screen + "\n", "utf-8")
    assert user.screen + "\n" == path.read_text("utf-8"), f"{path.name}: {__doc__}"


async def opened(user):
    await user.until(lambda: user.app.main_screen and user.app.main_screen.outline.cursor.is_origin)
    await user.settle()


def test_the_screens_of_one_rank(use, runs, size):
    Path("model.py").write_text("class Block:\n    def forward(self, x):\n        y = x @ self.w\n")
    os.utime("model.py", (0, 0))

    @use(feed=with_fixed_sentences(runs()), size=size)
    async def _(user):
        await opened(user)
        for name, keys in SCREENS.items():
            await user.press(*keys)
            check(user, name)


def test_the_screens_of_many_ranks(use, runs, size):
    @use(feed=with_fixed_sentences(runs(ranks=8, faulty=(5,))), size=size)
    async def _(user):
        await opened(user)
        for name, keys in {"rank-rows": "gh", "rank-map": "R"}.items():
            await user.press(*keys)
            check(user, name)


def test_the_screen_of_long_work(use, size):
    def feed(report):
        while True:
            report("Reading a.trace", 2, 5)
            time.sleep(0.05)

    @use(feed=feed, size=size)
    async def _(user):
        await user.until(lambda: "40%" in user.screen)
        check(user, "opening")
