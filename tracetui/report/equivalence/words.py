"""How distances, factors and measured tensors are spelled."""

import math
from collections.abc import Sequence

from tracetui.comparison.equivalence.result import Measurement, Quantity

MOST_NAMES = 6


def amount(share: float) -> str:
    """A relative distance: "1.3e-07", "0.52%", "140%"."""
    if not math.isfinite(share):
        return "infinite"
    if share < 1e-4:
        return f"{share:.1e}" if share else "0"
    return f"{share * 100:.2g}%" if share < 0.1 else f"{share * 100:,.0f}%"


def times(ratio: float) -> str:
    if not math.isfinite(ratio):
        return "infinitely many"
    return f"{ratio:.1f}" if ratio < 20 else f"{float(f'{ratio:.2g}'):,.0f}"


def factor(scale: float) -> str:
    if math.isclose(scale, round(scale, 2)) or abs(scale) >= 1.1:
        return f"{scale:,.2f}"
    return f"{scale:.4g}" if abs(scale - 1) > 0.01 else f"{scale:.7g}"


def listed(names: Sequence[str]) -> str:
    rest = len(names) - MOST_NAMES
    return ", ".join(names[:MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def subject(each: Measurement, article: str = "the ") -> str:
    """Such as "the gradient of head.weight". A label has no article."""
    if each.quantity is Quantity.LOSS:
        return f"{article}loss"
    if each.quantity is Quantity.DATA and each.module is None:
        return f"{article}loader's {each.tensor}"
    is_numbered = each.quantity in (Quantity.DATA, Quantity.INPUT, Quantity.OUTPUT)
    return f"{each.tensor if is_numbered else article + each.quantity.value} of {each.name}"


def how_far(each: Measurement) -> str:
    """What follows a tensor's name in a sentence."""
    if math.isinf(each.distance):
        return "has a NaN or an infinity in one run only"
    if each.floor is None or each.ratio is None:
        return f"differs by {amount(each.distance)}"
    floors = f"{times(each.ratio)} times its rounding floor of {amount(each.floor)}"
    return f"differs by {amount(each.distance)}, {floors}"


def sentence(text: str) -> str:
    """Of a text that begins with a word of ours, as a name would not stay the same."""
    return f"{text[0].upper()}{text[1:]}."
