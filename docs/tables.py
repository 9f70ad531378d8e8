"""Fill in the manual's tables that the code defines: `python docs/tables.py`.

A page asks for one with the lines `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from recorder.fingerprint.process import _ALLOWED_VARIABLES
from tracetui.diagnose.hazards import CATALOGUE, Remedy
from tracetui.diagnose.rules import all_rules
from tracetui.job.guarantees import REQUIREMENTS
from tracetui.report.guarantees import CONDITIONS, wanted
from tracetui.report.hazards import HAZARDS

DOCS = Path(__file__).parent
REMEDIES = {
    Remedy.FIXES: "fixes it",
    Remedy.FIXES_IF_STRICT: "fixes it, but not with `warn_only`",
    Remedy.RAISES: "raises",
    Remedy.NONE: "does not reach it",
}


def table(header: str, rows: list[tuple[str, ...]]) -> str:
    lines = [header, " | ".join(["---"] * len(rows[0])), *(" | ".join(row) for row in rows)]
    return "\n".join(f"| {line} |" for line in lines)


def globs(pattern: str) -> list[str]:
    """The names that a regular expression matches, with `*` where any text may stand."""
    pattern = re.sub(r"\(\?!.*?\)|aten\\\.|_\?$", "", pattern)
    pattern = re.sub(r"\[(\w+)\]", lambda match: f"({'|'.join(match[1])})", pattern)
    names: list[str] = []
    while group := re.search(r"\(([^()]*)\)(\??)", pattern):
        # A group multiplies only the alternative that it stands in.
        before = re.search(r"[^(|]*$", pattern[: group.start()])[0]
        after = re.match(r"(?:[^()|]|\([^()]*\))*", pattern[group.end() :])[0]
        choices = group[1].split("|") + [""] * len(group[2])
        expanded = "|".join(before + choice + after for choice in choices)
        pattern = pattern.replace(before + group[0] + after, expanded, 1)
    for name in pattern.split("|"):
        names.append("`" + re.sub(r"\.\*|\\w\+", "*", name) + "`")
    return names


def hazards() -> str:
    rows = [
        (
            each.device.upper(),
            ", ".join(globs(each.ops)),
            HAZARDS[each.id].when,
            REMEDIES[each.remedy],
        )
        for each in CATALOGUE
    ]
    return table("Device | Ops | When | Deterministic mode", rows)


def requirements() -> str:
    def listed(guarantees: frozenset) -> str:
        return ", ".join(sorted(f"`{each.value}`" for each in guarantees))

    rows = [
        (
            f"`{each.key}`",
            wanted(each),
            CONDITIONS[each.when.id],
            listed(each.guarantees & each.essential),
            listed(each.guarantees - each.essential),
            "" if each.value is None else f"`{each.value}`",
        )
        for each in REQUIREMENTS
    ]
    return table("Key | Needs | When | Required for | A precaution for | The mode sets", rows)


def rules() -> str:
    by_topic = defaultdict(list)
    for each in sorted(all_rules(), key=lambda each: (each.rank, each.id)):
        topic = sys.modules[each.explain.__module__].__doc__.splitlines()[0]
        by_topic[topic].append(f"`{each.id}`")
    return table("Rules | About", [(", ".join(ids), topic) for topic, ids in by_topic.items()])


def variables() -> str:
    return textwrap.fill(", ".join(sorted(globs(_ALLOWED_VARIABLES.pattern))), 100)


TABLES = {each.__name__: each for each in (hazards, requirements, rules, variables)}


def filled(page: str) -> str:
    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n{TABLES[match[2]]()}\n\n{match[3]}",
        page,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for path in DOCS.rglob("*.md"):
        path.write_text(filled(path.read_text("utf-8")), "utf-8")
