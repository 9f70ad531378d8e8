"""The wording of evidence about the data."""

from tracetui.diagnose.batches import DataSourceUnknown, DataSuspect, HashSeedDiffers
from tracetui.diagnose.facts import Facts, name_of
from tracetui.diagnose.result import Evidence
from tracetui.diagnose.rules import data

from ..words import shown, type_words
from .randomness import NAMES, OWN_LOADER
from .record_again import closer_look
from .wording import SORT_SETS, Wording, listed, placed, setting_words

_SKIP_AHEAD = """\
sampler.set_epoch(epoch)  # the epoch and `done`, its finished batches, come from the checkpoint
batches = itertools.islice(loader, done, None)"""
_SEED_WORKERS = """\
def seed_worker(_):
    dataset = torch.utils.data.get_worker_info().dataset
    dataset.rng = np.random.default_rng(torch.initial_seed())
loader = DataLoader(dataset, num_workers=2, worker_init_fn=seed_worker)"""
_SUSPECTS = {
    DataSuspect.POSITION: "an epoch or place that was not restored",
    DataSuspect.PYTHON_RANDOM: "Python's `random` before the first step",
    DataSuspect.NUMPY_RANDOM: "`numpy.random` before the first step",
    DataSuspect.GENERATOR_OBJECT: "a generator object",
    DataSuspect.FILE_ORDER: "the order of files",
    DataSuspect.SET_ORDER: "the order of a set",
}


def word(evidence: Evidence, facts: Facts) -> Wording | None:
    return _what_differs(evidence) or _source(evidence, facts)


def _what_differs(evidence: Evidence) -> Wording | None:
    match evidence:
        case data.BatchDiffers(record, differing, equal):
            same = f", and not in {listed(equal)}" if equal else ""
            return Wording(f"The batch from {placed(record)} differs in {listed(differing)}{same}.")
        case data.InputDiffers(record):
            return Wording(f"The data differs where it goes into {placed(record)}.")
        case data.OneSidedPreprocessing(record, side):
            return Wording(f"The data differs, and only {side} made it with {placed(record)}.")
        case data.LabelsDiffer(record):
            return Wording(f"The target of {placed(record)} differs.")
        case data.OutputsEqual():
            return Wording("The model's results are equal, so suspect the labels.")
        case data.BatchSizesDiffer(record, a, b):
            ours, theirs = (type_words(value.slot.dtype, value.slot.shape) for value in (a, b))
            return Wording(
                f"The batch size differs: {placed(record)} has {ours} in A and {theirs} in B.",
                "Use the same batch size, `drop_last` and gradient accumulation in both runs.",
                f"batch_size = {a.slot.shape[0]}",
            )
    return None


def _source(evidence: Evidence, facts: Facts) -> Wording | None:
    match evidence:
        case data.BatchOfStep(step):
            text = f"{facts.restored.name}'s data here is {facts.original.name}'s of step {step}"
            if not facts.is_resumed:
                fix = "Seed the sampler, and let no other code take batches from its iterator."
                return Wording(f"{text}: the order differs.", fix, OWN_LOADER)
            fix = "Save the epoch and the place in it, and restore both."
            return Wording(f"{text}: the sampler's place was not restored.", fix, _SKIP_AHEAD)
        case data.SteadyArgument(record, change):
            return Wording(
                "Each run keeps its value from step to step, so suspect a setting of the "
                "preprocessing.",
                "Give both runs the same value.",
                f"# {record.source}: {name_of(change)} = {shown(change[0])}, in both runs",
            )
        case data.GeneratorInUse(name, seeds_the_loader):
            use = "seeds shuffling and workers" if seeds_the_loader else "is in use"
            return Wording(f"The likely source is {NAMES[name]}, which {use} and differs.")
        case data.LoadersDiffer(settings):
            text = f"The loaders differ: {'; '.join(map(setting_words, settings[:2]))}."
            if facts.setting("loader.num_workers"):
                text += " Each worker has generators of its own."
            lines = (f"# {each.key.removeprefix('loader.')}={each.a!r}" for each in settings[:4])
            return Wording(text, "Build the DataLoader alike in both runs.", "\n".join(lines))
        case data.PreprocessingBranch(record):
            return Wording(
                "Suspect other code, or a branch or a size that follows the data.",
                "Prepare the data with the same code, from the same samples, in both runs.",
                f"# {record.source}: take the same branch in both runs",
            )
        case HashSeedDiffers(setting):
            text = f"{setting_words(setting)}, which changes the order of a set of strings."
            return Wording(text, "Sort every set before its order is used.", SORT_SETS)
        case DataSourceUnknown():
            return _unknown_source(evidence, facts)
    return None


def _unknown_source(found: DataSourceUnknown, facts: Facts) -> Wording:
    *some, last = (_SUSPECTS[each] for each in found.suspects)
    text = f"The traces do not show why. Suspect {', '.join(some)} or {last}."
    if found.has_workers:
        fix = "Seed each worker's generator objects, and sort sets and files."
        return Wording(f"{text} Workers are not recorded.", fix, _SEED_WORKERS)
    fix = "Seed every generator, and sort sets and files."
    snippet = f"recorder.deterministic(seed=0)\nrng = np.random.default_rng(0)\n{SORT_SETS}"
    if facts.is_resumed:
        fix, snippet = (
            "Restore the epoch, the place in it and the sampler's generator.",
            _SKIP_AHEAD,
        )
    if facts.has_ops:
        return Wording(text, fix, snippet)
    again = closer_look(facts)
    return Wording(text, f"{fix} To find the line: {again.sentence}", again.snippet, True)
