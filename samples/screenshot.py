"""Make the screenshots in docs/ from the pairs in samples/traces/."""

import argparse
import asyncio
import html
import os
import re
from pathlib import Path

from tracetui.commands.opening import Request
from tracetui.ui.app import TraceApp
from tracetui.ui.background.threads import FeedThread

SAMPLES = Path(__file__).absolute().parent
FONTS = "ui-monospace, Menlo, Consolas, DejaVu Sans Mono, monospace"
CELL = 12.2  # the width of a character in Rich's SVG

# The pair, the terminal's size, and the keys pressed.
SHOTS = {
    "screenshot.svg": ("bit-flip", (150, 44), ""),
    "screenshot-80x24.svg": ("lr", (80, 24), ""),
    "screenshot-layers.svg": ("rng", (100, 30), "m"),
}


async def screenshot(size, keys):
    feed = FeedThread(Request(["a.trace", "b.trace"]).once)
    feed.answered.wait(60)
    app = TraceApp(feed)
    async with app.run_test(size=size) as pilot:
        for key in (None, *keys):
            await (pilot.press(key) if key else pilot.pause())
            await pilot.pause(0.1)
            while app.workers or app.main_screen.tasks.running:
                await pilot.pause(0.1)
        await pilot.pause()
        return app.export_screenshot(title="tracetui a.trace b.trace", simplify=True)


def self_contained(svg):
    """Use the reader's own fonts, since the export fetches one from the web."""
    svg = re.sub(r"\s*(@font-face \{.*?\}|<!--.*?-->)", "", svg, flags=re.DOTALL)
    svg = re.sub(
        r'(<text class="[^"]*") x="([0-9.]+)"( y="[^"]*") textLength[^>]*>([^<]*)</text>',
        on_the_grid,
        svg,
    )
    return svg.replace("Fira Code, monospace", FONTS)


def on_the_grid(match):
    """Each word and each glyph in its own cell: a fallback font's widths would push them along."""
    start, x, y, text = match.groups()
    pieces = re.finditer(r"[!-~]{1,16}|[^\s]", html.unescape(text))
    return "".join(
        f'{start} x="{float(x) + piece.start() * CELL:.1f}"{y}>{html.escape(piece[0])}</text>'
        for piece in pieces
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=SAMPLES.parent / "docs", metavar="DIR")
    folder = parser.parse_args().output.absolute()
    os.environ.pop("NO_COLOR", None)
    for name, (pair, size, keys) in SHOTS.items():
        os.chdir(SAMPLES / "traces" / pair)  # so that the picture shows short paths
        (folder / name).write_text(self_contained(asyncio.run(screenshot(size, keys))), "utf-8")
        print(f"Wrote {folder / name}")


if __name__ == "__main__":
    main()
