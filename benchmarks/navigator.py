"""The UI on large runs, through a pseudo-terminal: time to the verdict, time a key, peak memory.

Run: .venv/bin/python benchmarks/navigator.py --scale 0.1
It uses the runs that scale.py makes, and makes them if they are not in --dir. Linux only.

For each kind of key: the median and the worst time until the screen answers, the worst until
background work is done too, and the most CPU time that the UI's own thread took.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from large_runs import Runs, many_kernels, many_steps
from terminal import Answer, Terminal

CASES = {"steps": many_steps, "kernels": many_kernels}
MOST_SECONDS, MOST_KEY_SECONDS, MOST_MEGABYTES = 1, 0.05, 300
QUIET = 0.3


def tour(terminal: Terminal, runs: Runs) -> dict[str, list[Answer]]:
    answers = defaultdict(list)

    def press(kind: str, *keys: str, **options: bool) -> None:
        answers[kind] += [terminal.press(key, **options) for key in keys]

    def enter(kind: str, text: str, **options: bool) -> None:
        press("typing", *text[:3], until_done=False)
        terminal.press(text[3:], until_done=False)
        press(kind, "Enter", **options)

    press("cursor", *"jjjjkkkkkk")
    press("page", "PgDn", "PgUp", "G", "g")
    press("origin", "o")
    press("divergence", *"]]]][[[[")
    press("input", "i", "\x7f")
    press("open, close", *"hhlhhl")
    press("only differences", "d", "d")
    press("next step", *"}}}{{")
    for step in (runs.step // 3, runs.step * 9 // 8):
        enter("go to step", f":{step}")
        expect(terminal, f"step {step}")
    enter("search", "/loss")
    press("search", *"nnN")
    enter("search", "/no such row", until_done=False)
    press("cursor, searching", *"kkkjjj", until_done=False)
    terminal.press("Esc")
    for key in "s?ftm":
        press("other screens", key, "q")
    press("origin", "o")
    expect(terminal, "← origin")
    return answers


def expect(terminal: Terminal, text: str) -> None:
    """A quick wrong answer counts for nothing."""
    if text not in terminal.text:
        raise SystemExit(f"{text!r} is not on the screen:\n{terminal.text}")


def peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1e3


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def judged(figure: float, target: float) -> str:
    return "within" if figure < target else "OVER"


def measure(runs: Runs, size: tuple[int, int], rounds: int) -> None:
    command = [sys.executable, "-m", "tracetui", runs.a, runs.diverged]
    openings = []
    for turn in reversed(range(rounds)):
        terminal = Terminal(command, size, QUIET)
        with terminal:
            times = []
            for text in f"at step {runs.step}", "← origin":
                seconds = terminal.wait_for(lambda screen, text=text: text in screen)
                times += [seconds, cpu_seconds(terminal.child.pid)]
            openings.append(times)
            if not turn:
                terminal.press("")
                answers, peak = tour(terminal, runs), peak_megabytes(terminal.child.pid)
    verdict, verdict_cpu, origin, origin_cpu = min(openings)
    print(f"{runs.a.parent.name}, {size[0]}x{size[1]}")
    print(f"  verdict on screen {verdict:6.2f} s   {judged(verdict, MOST_SECONDS)}", end="")
    print(f" ({verdict_cpu:.2f} s of CPU)")
    print(f"  cursor on origin  {origin:6.2f} s   ({origin_cpu:.2f} s of CPU)")
    print(f"  peak memory       {peak:6.0f} MB  {judged(peak, MOST_MEGABYTES)}")
    print("  ms                median   worst    done  UI CPU")
    for kind, each in answers.items():
        firsts = [answer.first for answer in each if answer.size] or [0]
        figures = statistics.median(firsts), max(firsts), max(answer.last for answer in each)
        figures += (max(answer.work for answer in each),)
        row = "".join(f"{figure * 1e3:8.0f}" for figure in figures)
        print(f"  {kind:<17}{row[1:]}  {judged(max(firsts), MOST_KEY_SECONDS)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="0.1 for a tenth of the size")
    parser.add_argument("--dir", type=Path, default=Path(tempfile.gettempdir()) / "tracetui-scale")
    parser.add_argument("--only", choices=CASES, action="append")
    parser.add_argument("--size", nargs=2, type=int, default=(80, 24), metavar=("COLS", "ROWS"))
    parser.add_argument("--rounds", type=int, default=3, help="of opening; the best counts")
    options = parser.parse_args()
    for name in options.only or CASES:
        # Elsewhere, because a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            runs = pool.submit(CASES[name], options.dir, options.scale).result()
        measure(runs, tuple(options.size), max(1, options.rounds))


if __name__ == "__main__":
    main()
