"""The sections of a summary, as blocks of the document model. `layout` puts them in order."""

import shlex
from collections.abc import Sequence
from functools import partial
from itertools import compress

from tracetui.comparison.result import RankRole
from tracetui.diagnose.result import Confidence, Relevance

from ..lines import CODE_SPAN, Tone
from ..prefixes import without
from ..summary import Cause, Cell, ComparisonSummary, Finding, Row, SettingRow, Unstable
from ..views.checkpoints import GUARANTEE_OUTCOMES, CheckpointOutcome, checkpoints
from ..words import count, rank_ranges
from . import model, wording
from .model import Block, Field, Paragraph, Phrase, Section, Table, literal, paragraph
from .values import bit_lines, error_words, extent, side_by_side

_COMPACT_RANKS, _COMPACT_SETTINGS = 6, 8
_OUTCOME_TONES = {
    CheckpointOutcome.FAILED: Tone.BAD,
    CheckpointOutcome.PASSED: Tone.GOOD,
    CheckpointOutcome.NOT_EXAMINED: Tone.MUTED,
}
_ROLE_TONES = {RankRole.ORIGIN: Tone.BAD, RankRole.EQUAL: Tone.GOOD}
_RELEVANCE_TONES = {
    Relevance.CHANGES_BITS: Tone.BAD,
    Relevance.MAY_CHANGE_BITS: Tone.WARNING,
    Relevance.HARMLESS: Tone.MUTED,
}
_unwrapped = partial(Phrase, wraps=False)


def checks(summary: ComparisonSummary) -> Section:
    rows = []
    guarantee, *others = checkpoints(summary)
    meaning = f"({wording.GUARANTEES[summary.guarantee]})"
    compact: list[Block] = []
    if len(summary.runs) > 1:
        name, outcome = summary.guarantee.value, GUARANTEE_OUTCOMES[guarantee.outcome]
        compact = [paragraph(f"{name} {meaning} {outcome}.")]
        guarantee = guarantee._replace(detail=f"{name} {meaning}")
    for each in guarantee, *others:
        answer = Phrase(each.answer, _OUTCOME_TONES[each.outcome])
        rows.append(_cells(f"{each.number}. {each.subject}", answer, each.detail))
    table = Table(("Check", "Result", "Detail"), rows, compact, kind="checkpoints")
    return Section("", [table], "Guarantee")


def place(
    title: str, finding: Finding, summary: ComparisonSummary, most_kernels: int | None, prefix: str
) -> Section:
    text = without(prefix, finding.explanation)
    explanation = paragraph(Phrase(text, unbroken=wording.paths(summary)))
    where = Section(title, [model.FactList(wording.place(finding, summary)), explanation], title)
    healed = [Field("Healed", [paragraph(wording.HEALED)])] if finding.healed else []
    return Section("", [where, kernels(finding, most_kernels), *healed])


def kernels(finding: Finding, most: int | None = None) -> Block:
    launches = model.BulletList([paragraph(*each) for each in _launches(finding, most)])
    label = "Kernels" if launches.items[1:] else "Kernel"
    return Field(label, [launches]) if launches.items else launches


def _launches(finding: Finding, most: int | None) -> list[tuple[Phrase, ...]]:
    launches = wording.kernels(finding)
    shown = [(literal(name), _unwrapped(remark, Tone.MUTED)) for name, remark in launches[:most]]
    rest = len(launches) - len(shown)
    return [*shown, (Phrase(f"and {rest:,} more", Tone.MUTED),)] if rest else [*shown]


def values(rows: Sequence[Row], sides: Sequence[str], limit: int, mark: str = "!") -> Table:
    """A beside B, for at most `limit` tensors and values."""
    shown, more = wording.leading_rows(rows, limit)
    cells = []
    for row in shown:
        name = paragraph(Phrase("out " if row.is_output else "in ", Tone.MUTED), literal(row.name))
        both = (_value(cell, row.differs) for cell in (row.a, row.b)[: len(sides)])
        cells.append([paragraph(Phrase("differs" * row.differs, Tone.BAD)), name, *both])
    columns = model.Preformatted(partial(side_by_side, rows, sides, limit=limit, mark=mark))
    return Table(("", "Tensor or value", *sides), cells, [columns], more)


def _value(cell: Cell | None, differs: bool) -> Paragraph:
    if cell is None:
        return paragraph(Phrase(wording.ABSENT, Tone.MUTED))
    value = literal(cell.value, Tone.BAD if differs else Tone.PLAIN)
    stats = Phrase(cell.stats and f" ({cell.stats})", Tone.MUTED)
    return paragraph(value, " ", literal(cell.type, Tone.MUTED), stats)


def sizes(rows: Sequence[Row], sides: Sequence[str], *, bits: bool = True) -> Section:
    """How far apart the two sides are, for the rows whose tensors were kept or sketched."""
    blocks: list[Block] = []
    for row in rows:
        said = [extent(row.difference)] if row.difference else []
        said += [error_words(row.size)] if row.size else []
        if said:
            sentence = paragraph(Phrase(row.name, code=True), f": {' '.join(said)}")
            blocks.append(Field("Size", [sentence]))
        if row.difference and bits:
            blocks.append(model.Preformatted(partial(bit_lines, row.difference, sides)))
    return Section("", blocks)


def missing_size(finding: Finding) -> Section:
    """What the digests are, and how to measure the difference that they stand for."""
    pairs = ((row.a, row.b) for row in finding.rows if row.differs)
    if not any(a and b and a.is_digest and a.type == b.type for a, b in pairs):
        return Section("", [])
    text = (
        "Not measured: the hex numbers are hashes of the tensors. To see how far apart these are, "
        "record both runs with `--sketch`."
    )
    return Section("", [Field("Size", [paragraph(Phrase(text, code=CODE_SPAN))])])


def cause(cause: Cause, paths: Sequence[str] = ()) -> Section:
    doubt = Tone.MUTED if cause.confidence is Confidence.SHOWN else Tone.WARNING
    confidence = Phrase(f" ({wording.CONFIDENCE[cause.confidence]}). ", doubt)
    evidence = Phrase(cause.evidence, unbroken=paths)
    why = paragraph(Phrase(cause.kind.value, Tone.STRONG), confidence, evidence)
    fix = paragraph(Phrase(cause.fix, code=CODE_SPAN, unbroken=paths))
    snippet = model.CodeBlock(cause.snippet.strip("\n").split("\n") if cause.snippet else [])
    advice = "Next step" if cause.confidence is Confidence.NONE else "Fix"
    parts = [Section("Cause", [why], "Cause"), Section(advice, [fix, snippet], advice)]
    if cause.proof:
        parts.insert(1, Section("Proof", [paragraph(Phrase(cause.proof.text))], "Proof"))
    return Section("", parts)


def unstable(summary: ComparisonSummary, most_kernels: int | None = None) -> Section:
    heading = ("Op", "Disagreed with its replay", "Module", "Source", "First at", "Size", "Kernels")
    ops = [_unstable_op(each, summary, most_kernels) for each in summary.unstable]
    used = [any(cells[at].phrases for cells, _ in ops) for at in range(len(heading))]
    rows = [list(compress(cells, used)) for cells, _ in ops]
    table = Table(list(compress(heading, used)), rows, [compact for _, compact in ops])
    hints = []
    for side, run in zip(wording.RUNS, summary.runs, strict=False):
        if any(each.side == side for each in summary.unstable):
            command = literal(f"tracetui repro {shlex.quote(run.path)} -o DIR", Tone.CODE)
            hint = paragraph(command, " writes a standalone script that runs the op many times.")
            hints.append(Field("Repro", [hint]))
    return Section("Unstable ops", [table, *hints])


def _unstable_op(
    op: Unstable, summary: ComparisonSummary, most: int | None
) -> tuple[list[Paragraph], Block]:
    """Its row of the table, and the same in compact form."""
    finding, trace = op.finding, f" in {op.side}" if len(summary.runs) > 1 else ""
    how_often = f"{op.mismatches:,} of {count(op.calls, 'call')}{trace}"
    facts = dict(wording.place(finding, summary, omit=("step", "model", "op", "tensor")))
    when = [f", {name} {facts[name]}" for name in ("rank", "phase") if name in facts]
    size = extent(finding.difference) if finding.difference else ""
    launches = [part for each in _launches(finding, most) for part in (Phrase(", "), *each)][1:]
    cells = _cells(literal(finding.op or ""), how_often)
    cells += _cells(literal(facts.get("module", "")), literal(finding.source or ""))
    cells += [paragraph(f"step {finding.step}", *when), paragraph(size), paragraph(*launches)]
    name = literal(finding.op or "An op", Tone.STRONG)
    about: list[Block] = [
        paragraph(name, " disagreed with its replay in ", _unwrapped(how_often, Tone.BAD)),
        model.FactList([("first at step", str(finding.step)), *facts.items()]),
    ]
    if finding == summary.first:  # its size and kernels are under "Origin"
        return cells, Field("Unstable", about)
    return cells, Section("", [Field("Unstable", [*about, paragraph(size)]), kernels(finding)])


def ranks(summary: ComparisonSummary, *figure: Block) -> Section:
    rows, compact = [], []
    for row in summary.ranks:
        role = Phrase(row.role.value, _ROLE_TONES.get(row.role, Tone.WARNING))
        rows.append(_cells(rank_ranges(row.ranks), role, wording.hosts_words(row.hosts), row.text))
        who = Phrase(f"{rank_ranges(row.ranks, 4)} ({role.text}): ", Tone.STRONG)
        compact.append(paragraph(who, row.text, hang=2))
    if rest := sum(len(row.ranks) for row in summary.ranks[_COMPACT_RANKS:]):
        more = _unwrapped(f"and {count(rest, 'more rank')}", Tone.MUTED)
        compact[_COMPACT_RANKS:] = [paragraph(more)]
    table = Table(("Ranks", "Role", "Hosts", "What they show"), rows, compact)
    return Section("Ranks", [paragraph(summary.spread), table, *figure], "Ranks")


def settings(summary: ComparisonSummary) -> Section:
    relevant = wording.relevant_settings(summary)
    harmless = wording.ranked_settings(summary).get(Relevance.HARMLESS, [])
    title = count(len(harmless), "harmless difference")
    more = len(relevant[_COMPACT_SETTINGS:])
    left_out = ", and ".join([f"{more:,} more"] * bool(more) + [title] * bool(harmless))
    last = _unwrapped(f"and {left_out}" if relevant and left_out else left_out, Tone.MUTED)
    compact = [*map(_setting_line, relevant[:_COMPACT_SETTINGS]), paragraph(last)]
    blocks = _settings_table(relevant, compact), model.Collapsed(title, [_settings_table(harmless)])
    return Section("Settings that differ", blocks, "Settings")


def _settings_table(settings: Sequence[SettingRow], compact: Sequence[Block] = ()) -> Table:
    rows = []
    for each in settings:
        relevance = Phrase(wording.RELEVANCE[each.relevance], _RELEVANCE_TONES[each.relevance])
        texts = _cells(*map(literal, wording.setting_texts(each)))
        rows.append([*texts, paragraph(relevance, each.why and f": {each.why}")])
    return Table(("Setting", "A", "B", "Relevance"), rows, compact, kind="settings")


def _setting_line(setting: SettingRow) -> Paragraph:
    key, a, b = wording.setting_texts(setting)
    if key.startswith("command"):
        a, b = wording.differing_words(a, b)
    parts: list[Phrase | str] = [_unwrapped("A ", Tone.LABEL), literal(a, Tone.WARNING), ", "]
    parts += [_unwrapped("B ", Tone.LABEL), literal(b, Tone.WARNING)]
    if setting.relevance is Relevance.CHANGES_BITS:
        parts += [" ", _unwrapped(f"({wording.RELEVANCE[setting.relevance]})", Tone.BAD)]
    return paragraph(literal(key), ": ", *parts, hang=2)


def coverage(summary: ComparisonSummary) -> Section:
    is_alone = len(summary.runs) == 1
    label, *names = ("Covered", "Trace") if is_alone else ("Compared", "Run A", "Run B")
    words = f"{summary.compared.description} {summary.compared.tensors_description}".rstrip()
    blocks: list[Block] = [Section("", [paragraph(words)], label)]
    setups = [paragraph(wording.setup_words(run.setup)) for run in summary.runs]
    is_shared = setups[0] == setups[-1]
    for name, run, setup in zip(names, summary.runs, setups, strict=True):
        size = count(run.steps, "step") + (f" on {run.ranks:,} ranks" if run.ranks > 1 else "")
        about = Phrase(f" ({size}, {run.level.label} level, {run.ending})", Tone.MUTED)
        blocks.append(
            Field(name, [paragraph(literal(run.path), about), *[setup] * (not is_shared)])
        )
    if is_shared and setups[0].phrases:
        blocks.append(Field("Made with", setups[:1]))
    return Section("What was covered", blocks)


def remarks(summary: ComparisonSummary) -> Section:
    """Three lists: the problems, the notes and what was waived."""
    sentence = partial(Phrase, code=wording.COMMAND_SPAN, unbroken=wording.paths(summary))

    def listed(title: str, label: str, texts: Sequence[str], tone: Tone = Tone.LABEL) -> Section:
        items = [Section("", [paragraph(sentence(text))], label, tone) for text in texts]
        return Section(title, [model.BulletList(items)])

    problems = listed("Problems", "Problem", summary.problems, Tone.WARNING)
    notes = listed("Notes", "Note", summary.notes)
    return Section("", [problems, notes, listed("Waived", "Waived", summary.waived)])


def _cells(*contents: Phrase | str) -> list[Paragraph]:
    return [paragraph(each) for each in contents]
