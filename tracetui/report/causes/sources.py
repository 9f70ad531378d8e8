"""The wording of evidence about what precedes the data: samplers, workers, generators, listings."""

from .templates import Wording, WordingTable

# Recording the ops would tell no more about these.
BEFORE_ANY_OP = frozenset(
    {"unseeded-generator", "generator-object-seeds-differ", "generator-object-not-restored"}
    | {"listing-order-differs", "workers-persist", "generator-drawn-in-setup", "epoch-order-lost"}
)

WORDING: WordingTable = {
    "same-samples": Wording("The sampler gave the same indices in both runs"),
    "other-samples": Wording("The sampler gave other indices"),
    ("other-samples", "first"): Wording("{text}: the first is {first[0]} in A and {first[1]} in B"),
    "record-differs": Wording("The result of {record} differs"),
    ("record-differs", "side"): Wording("Only {side} ran {record}"),
    ("record-differs", "is_at_start"): Wording("{record:name} differs before any training"),
    "unseeded-generator": Wording(
        "The likely source is a generator that got no seed: {suspects:call_sites}",
        "Give it a seed. The global seeds do not reach it.",
        "{suspects:seeded}",
    ),
    "generator-object-seeds-differ": Wording(
        "The likely source is {suspect:call}, whose seed is {a} in A and {b} in B",
        "Seed it from constants: not from the time, a process id or `hash()` of a string.",
        "seed = {a}  # at {suspect.source}, in both runs",
    ),
    "generator-object-not-restored": Wording(
        "The likely source is {suspect:call}. {original} had drawn from it before the checkpoint, "
        "and {restored} starts it anew",
        "Save that generator's state in the checkpoint, and restore it.",
        'checkpoint["own"] = rng.bit_generator.state  # when saving\n'
        'rng.bit_generator.state = checkpoint["own"]  # on resume',
    ),
    ("generator-object-not-restored", "is_python"): Wording(
        snippet='checkpoint["own"] = rng.getstate()  # when saving\n'
        'rng.setstate(checkpoint["own"])  # on resume'
    ),
    ("generator-object-not-restored", "is_torch"): Wording(
        fix="{fix} If it shuffles, save it after the epoch's loop has ended.",
        snippet='checkpoint["own"] = generator.get_state()  # when saving\n'
        'generator.set_state(checkpoint["own"])  # on resume',
    ),
    "generator-drawn-in-setup": Wording(
        "The likely source is {generator:generator}, which was drawn from before the first step"
    ),
    "listing-order-differs": Wording(
        "The likely source is {suspects:call_sites}, which gave the same names in another order",
        "Sort the listing. Its order depends on the file system, and on how the files were copied.",
        "{suspects:sorted}",
    ),
    "workers-persist": Wording(
        "The likely source is `persistent_workers=True`: the workers have served "
        "{epochs[0]:epochs} before this one in A, and {epochs[1]} in B. They keep the generators "
        "and the copy of the dataset that they started with",
        "Set `persistent_workers=False`, so that each epoch starts its workers anew in both runs.",
        "loader = DataLoader(dataset, ..., persistent_workers=False)",
    ),
    ("workers-persist", "stale"): Wording("{text}, and never saw {stale} change"),
    "workers-persist-too": Wording(
        "The loader has `persistent_workers=True`, so it takes a seed for its workers in a run's "
        "first epoch alone",
        "Also set `persistent_workers=False`.",
        "loader = DataLoader(dataset, ..., persistent_workers=False)",
    ),
    "batch-drawn-ahead": Wording(
        "{original} made this batch in the step before",
        "Save that batch too, and train on it first after the resume.",
        'checkpoint["batch"] = batch  # when saving\nbatch = checkpoint["batch"]  # on resume',
    ),
    "batch-may-be-drawn-ahead": Wording(
        fix="If the script makes each batch a step ahead, save that batch too."
    ),
    "data-source-unknown": Wording(
        "The traces do not show why. Suspect {suspects:suspects}",
        "{suspects:remedies}",
        "{suspects:remedy_lines}",
    ),
    ("data-source-unknown", "lacks_ops"): Wording(
        fix="{fix} To find the line: {again.sentence}", snippet="{again.snippet}"
    ),
    ("data-source-unknown", "has_workers"): Wording("{text}. The workers' ops are not recorded"),
}
