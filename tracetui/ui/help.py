"""The help: the keys, and what the glyphs mean."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest

from textual.binding import Binding, BindingType

from tracetui.report.lines import Line, Span, Tone, hanging, paragraphs, plain, wrap

from .glyphs import LOOKS

_KEY_NAMES = {
    "up": "↑",
    "down": "↓",
    "left": "←",
    "right": "→",
    "pageup": "PgUp",
    "pagedown": "PgDn",
    "escape": "Esc",
    "comma": ",",
    "full_stop": ".",
}
_KEY_COLUMN = 20
_HELP_COLUMN = 88


def help_lines(groups: Mapping[str, Iterable[BindingType]], width: int) -> list[Line]:
    """Built from the bindings themselves, so that it cannot go stale."""

    columns = 2 if width >= 2 * _HELP_COLUMN else 1
    width = min(width, _HELP_COLUMN)

    def item(lead: Span, text: str) -> list[Line]:
        lead = lead._replace(text=f"  {lead.text}".ljust(_KEY_COLUMN))
        return hanging(lead, wrap(text, width - _KEY_COLUMN))

    blocks = []
    for title, bindings in groups.items():
        lines = [[Span(title, Tone.STRONG)]]
        for binding in bindings:
            if isinstance(binding, Binding) and binding.description:
                keys = " ".join(map(_key_name, binding.key.split(",")))
                lines += item(
                    Span(keys, Tone.LABEL), binding.description[0].lower() + binding.description[1:]
                )
        blocks.append(lines)
    legend = [[Span("Glyphs", Tone.STRONG)]]
    for look in LOOKS.values():
        legend += item(Span(f"{look.glyph} {look.word}", look.tone), look.meaning)
    if columns == 1:
        return paragraphs(*blocks[:2], legend, *blocks[2:])
    both = zip_longest(
        paragraphs(*blocks[:2], legend), paragraphs(*blocks[2:]), fillvalue=[Span("")]
    )
    return [[*left, Span(" " * (width - len(plain(left)))), *right] for left, right in both]


def _key_name(key: str) -> str:
    return _KEY_NAMES.get(key, key if len(key) == 1 else key.title())
