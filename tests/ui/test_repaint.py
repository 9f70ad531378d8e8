"""A terminal that gets the differ's bytes ends up as one that got Textual's."""

import random
from itertools import pairwise

import pyte
import pytest

from tracetui.ui.terminal import FrameDiffer

WIDTH, HEIGHT = 60, 14
STYLES = ["", "39;49", "1;31;49", "2", "7", "4;34", "1;7;32", "44"]
WORDS = ["a", "blocks.1", " ", "   ", " " * 14, "│ ", "≠", "━━━━", "0123456789abcdef"]


def run_of(chance, width):
    text = "".join(chance.choices(WORDS, k=width))[:width]
    cuts = sorted({0, width, *chance.choices(range(width), k=3)})
    return "".join(
        f"\x1b[{chance.choice(STYLES)}m{text[start:stop]}\x1b[0m" for start, stop in pairwise(cuts)
    )


def frame(rows, x=0, top=0):
    return "\n".join(f"\x1b[{y + 1};{x + 1}H{row}" for y, row in enumerate(rows, top))


def look(screen):
    """A space shows neither its colour nor its weight."""
    return [
        cell if cell.data != " " or cell.reverse or cell.underscore else (" ", cell.bg)
        for y in range(HEIGHT)
        for cell in map(screen.buffer[y].__getitem__, range(WIDTH))
    ]


class Both:
    def __init__(self):
        self.differ = FrameDiffer()
        self.differ.resize(WIDTH, HEIGHT)
        self.plain, self.diffed = pyte.Screen(WIDTH, HEIGHT), pyte.Screen(WIDTH, HEIGHT)

    def send(self, data):
        sent = self.differ.translate(data)
        pyte.Stream(self.plain).feed(data)
        pyte.Stream(self.diffed).feed(sent)
        assert look(self.diffed) == look(self.plain)
        return sent


@pytest.mark.parametrize("seed", range(8))
def test_any_frames_draw_the_same(seed):
    chance, both = random.Random(seed), Both()
    for _ in range(25):
        x, top = chance.randrange(WIDTH), chance.randrange(HEIGHT)
        width, height = chance.randint(1, WIDTH - x), chance.randint(1, HEIGHT - top)
        data = frame([run_of(chance, width) for _ in range(height)], x, top)
        both.send(data)
        assert both.send(data) == ""


@pytest.mark.parametrize("shift", [1, -1, 5, -3])
def test_rows_that_moved_are_scrolled_and_not_sent_again(shift):
    chance, both = random.Random(shift), Both()
    rows = [run_of(chance, WIDTH) for _ in range(30)]
    whole = both.send(frame([rows[0], *rows[10:22], rows[1]]))
    moved = both.send(frame(rows[10 + shift : 22 + shift], top=1))
    assert len(moved) < len(whole) * (abs(shift) + 2) / HEIGHT


def test_wide_characters_come_and_go():
    both = Both()
    for text in ("ab模型cd    ", "a模型 cd    ", "abcdefghij  ", "e\u0301 模型      "):
        both.send(frame([text]))


def test_after_a_resize_or_a_suspension_all_is_drawn_again():
    both = Both()
    both.send(frame(["kept"]))
    for forget in (both.differ.forget, lambda: both.send("\x1b[?1049h")):
        forget()
        pyte.Stream(both.diffed).feed("\x1b[Ha message from the shell")
        assert "kept" in both.send(frame(["new"], top=3))


@pytest.mark.parametrize(
    "strange",
    [
        "\x1b[2;1Hone\x1b[3Ctwo",  # a relative move
        "\x1b[2;1H\x1b[K",  # an erasure
        "\x1b[2;1H\x1b[1m\x1b[31mtwo styles\x1b[0m",
        "\x1b[2;1Hone\ntwo",  # text with no position
        "\x1b[2;1Hone\rtwo",
        "\x1b[2;1H\x1b[4:3mcurly\x1b[0m",
        "\x1b[?2026h\x1b[2;1Hjoined\x1b[?2026l",
        "\x1b[Hhome",
        "\x1b[2J",
    ],
    ids=ascii,
)
def test_after_output_that_is_not_understood_all_is_sent_as_it_is(strange):
    both, known = Both(), frame(["kept", "to be drawn over"])
    assert both.send(known) != known
    for data in (strange, known, known):
        assert both.send(data) == data


def test_modes_queries_and_the_bell_pass_and_change_nothing():
    both, known = Both(), frame(["kept"])
    both.send(known)
    for data in ("\x1b[?25l", "\x1b[?2026$p", "\x1b[>1u", "\x1b[<u", "\a", "\x1b]22;default\a", ""):
        assert both.differ.translate(data) == data
    assert both.send(known) == ""
