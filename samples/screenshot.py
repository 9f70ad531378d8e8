"""Make docs/screenshot.svg: the UI as it opens on a pair in samples/traces/."""

import argparse
import asyncio
import os
import re
from pathlib import Path

from tracetui.diff.comparison import Comparison
from tracetui.store.trace import open_trace
from tracetui.ui.app import TraceApp

SAMPLES = Path(__file__).absolute().parent
FONTS = "ui-monospace, Menlo, Consolas, DejaVu Sans Mono, monospace"


async def screenshot(size):
    app = TraceApp(Comparison(open_trace("a.trace"), open_trace("b.trace")))
    async with app.run_test(size=size) as pilot:
        await pilot.pause()
        return app.export_screenshot(title="tracetui a.trace b.trace", simplify=True)


def self_contained(svg):
    """Use the reader's own fonts, since the export fetches one from the web."""
    svg = re.sub(r"\s*(@font-face \{.*?\}|<!--.*?-->)", "", svg, flags=re.DOTALL)
    svg = svg.replace("<text ", '<text xml:space="preserve" ')  # or librsvg drops the indents
    return svg.replace("Fira Code, monospace", FONTS)


def main():
    pairs = sorted(path.name for path in (SAMPLES / "traces").iterdir())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pair", nargs="?", choices=pairs, default="bit-flip")
    parser.add_argument("--size", nargs=2, type=int, default=(100, 38), metavar=("COLS", "ROWS"))
    parser.add_argument("-o", "--output", type=Path, default=SAMPLES.parent / "docs/screenshot.svg")
    options = parser.parse_args()

    output = options.output.absolute()
    os.environ.pop("NO_COLOR", None)
    os.chdir(SAMPLES / "traces" / options.pair)  # so that the picture shows short paths
    svg = asyncio.run(screenshot(tuple(options.size)))
    output.write_text(self_contained(svg), encoding="utf-8")
    print(f"Wrote {output}")


if __name__ == "__main__":
    main()
